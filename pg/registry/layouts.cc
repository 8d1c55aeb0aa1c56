#include "pg/registry/layouts.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/wire.h"
#include "pg/lifecycle/drain.h"

namespace cohort::internal {
namespace {

std::string UnsoundKey(const SharedCommunicator& one) {
  return absl::StrCat("unsound ", one.spec().id);
}
bool IsUnsound(const SharedCommunicator& one, const Ballot& all) {
  return all.MaxOf(UnsoundKey(one)) || !all.Balanced(UnsoundKey(one));
}
std::string EvictKey(const SharedCommunicator& one) {
  return absl::StrCat("evict ", one.spec().id);
}

}  // namespace

// This rank's part of a layout.
struct Layouts::Planned {
  // Puts the candidates that it can use into `shared`, and the rest into `unmatched`. All members
  // of one hold it and plan its members alike, so they match alike.
  void Match(SharedList candidates) {
    for (size_t i = 0; i < specs.size(); ++i) {
      shared[i] = BestToTakeOver(candidates, specs[i], plan.communicators[i].lane);
      if (shared[i] != nullptr) std::erase(candidates, shared[i]);
    }
    unmatched = std::move(candidates);
  }

  Layout layout;
  Plan plan;
  // One of each for each planned communicator. The second is null where none has been found to
  // keep.
  std::vector<CommunicatorSpec> specs = {};
  SharedList shared = {};
  SharedList unmatched = {};
};

// Adds the layout to the ballot.
absl::StatusOr<Layouts::Planned> Layouts::PlanLayout(Call& call, LayoutConfig config,
                                                     const View& over, Ballot& ballot) const {
  const Members& ranks = over.members;
  const FlightRecorder::Span span(*call.executor().recorder, "planning");
  if (config.world.value_or(ranks.size()) != ranks.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the layout is for a world of ", *config.world,
                                                   " ranks, but there are ", ranks.size(),
                                                   "; change it or leave it out"));
  }
  if (config.cpu_twins && call.backends().Of(Backend::kHost) == nullptr) {
    return absl::InvalidArgumentError("cpu_twins need the MPI bootstrap; use it, or turn them off");
  }
  config.world = ranks.size();
  std::optional<Planned> planned;
  // The config's embedding rules are the caller's code, and may throw.
  COHORT_RETURN_IF_ERROR(CatchingExceptions([&]() -> absl::Status {
    COHORT_ASSIGN_OR_RETURN(Layout layout, Layout::Create(std::move(config)));
    for (const auto& [field, value] : layout.Describe()) ballot.Require(field, value);
    Plan plan = MakePlan(layout, *over.PlaceOf(info_.rank), options_.sharing);
    planned = {std::move(layout), std::move(plan)};
    return absl::OkStatus();
  }));
  for (const PlannedCommunicator& one : planned->plan.communicators) {
    View group = over.Select(one.members);
    planned->specs.push_back({.name = one.name,
                              .site = "",
                              .members = std::move(group.members),
                              .order = std::move(group.order),
                              .backend = one.cpu ? Backend::kHost : info_.backend,
                              .options = one.options});
  }
  planned->shared.resize(planned->specs.size());
  return *std::move(planned);
}

// The first vote on a new layout. Destroy spares the default group and Abort does not, so after a
// failure only some ranks may have it, and the rest would wait in Default alone. Then all end it.
absl::StatusOr<Ballot> Layouts::VoteOnLayout(Call& call, const RendezvousPtr& rendezvous,
                                             Ballot ballot, const absl::Status& mine) {
  const std::shared_ptr<GroupState> group = table_.Default(rendezvous->members());
  if (group != nullptr) ballot.Max("has a default", 1);
  if (group == nullptr || group->shared->failed()) ballot.Min("has no sound default", info_.rank);
  COHORT_ASSIGN_OR_RETURN(Ballot all, call.Vote(rendezvous, std::move(ballot), mine));
  const std::optional<int64_t> without = all.MinOf("has no sound default");
  if (!without || !all.MaxOf("has a default")) return all;
  releaser_.Run(call, {.claimed = group ? table_.Claim({group}) : Resources(),
                       .forced = absl::AbortedError(absl::StrCat(
                           "the default group had failed or been aborted on rank ", *without))});
  COHORT_RETURN_IF_ERROR(call.Vote({rendezvous}, call.interruption()));
  return all;
}

absl::Status Layouts::Build(Call& call, const RendezvousPtr& rendezvous, Planned planned, View view,
                            const Site& site) {
  std::vector<std::string> lanes;
  for (size_t i = 0; i < planned.shared.size(); ++i) {
    planned.specs[i].site = site.text;
    planned.specs[i].id = StableHash(rendezvous->id(), planned.specs[i].name);
    lanes.push_back(planned.plan.communicators[i].lane);
    if (planned.shared[i] != nullptr) table_.EndIdleness(*planned.shared[i]);
  }
  const auto fail = [&](const absl::Status& why) {
    releaser_.RollBack(call, AsResources(table_.IdleAmong(rendezvous->members())), why);
    releaser_.AbortUnused(call, why);
    return why;
  };
  absl::StatusOr<Splits> splits =
      warm_.Prepare(call, rendezvous, planned.specs, lanes, planned.shared, site);
  if (!splits.ok()) return fail(splits.status());

  Batch fresh = {
      .list = {},
      .any_on_host = info_.backend == Backend::kHost || planned.layout.config().cpu_twins,
      .splits = *std::move(splits)};
  for (size_t i = 0; i < planned.shared.size(); ++i) {
    if (planned.shared[i] != nullptr) continue;
    const CommunicatorSpec& spec = planned.specs[i];
    planned.shared[i] = fresh.list.emplace_back(
        table_.AddShared(spec, lanes[i], WarmLanes::ParentOf(fresh.splits, spec, lanes[i])));
  }
  RendezvousPtr farewell = rendezvous->OpenFarewell();
  const absl::Status made =
      factory_.Establish(call, rendezvous, std::move(fresh), {farewell}, options_.nvls.reserve);
  if (!made.ok()) return fail(made);
  table_.membership().Commit(std::move(view));
  table_.PublishView();
  releaser_.ForgetUnreported();
  latest_ = planned.layout.config();
  return table_.AddLayout(std::move(planned.layout), planned.plan, planned.shared, site,
                          std::move(farewell));
}

SharedList Layouts::Candidates(const Members& ranks) const {
  SharedList candidates = table_.layout() ? table_.shared() : SharedList();
  std::erase_if(candidates, [&](const auto& one) {
    const auto further = [](const auto& group) { return group->origin != GroupState::kLayout; };
    return one->last_layout() == 0 || one->idle() || one->alone() ||
           std::ranges::any_of(table_.GroupsOf(*one), further);
  });
  std::ranges::copy(table_.IdleAmong(ranks), std::back_inserter(candidates));
  SortAlike(candidates);
  return candidates;
}

// Ranks hold different communicators, so each says which it would drop, and all drop those.
void Layouts::ProposeKeeping(Call& call, const Members& ranks, Planned& planned,
                             Ballot& ballot) const {
  const SharedList candidates = Candidates(ranks);
  const auto drop = [&](const std::string& key) {
    ballot.Max(key, 1);
    ballot.Max("drops", 1);
  };
  for (const auto& one : candidates) {
    ballot.Pledge("candidates", one->spec().id, one->spec().members);
    if (!one->awake() || one->failed()) drop(UnsoundKey(*one));
    if (const auto made = one->communicator()) {
      for (const std::string& key : {UnsoundKey(*one), std::string("drops")}) {
        PledgeInStep(*made, key, ballot);
      }
    }
  }
  planned.Match(candidates);
  // An idle communicator must not cost a new one its NVLS.
  double room = budget_.Room(options_.nvls.reserve);
  for (size_t i = 0; i < planned.shared.size(); ++i) {
    const CommunicatorSpec& spec = planned.specs[i];
    if (!planned.shared[i])
      room -= budget_.Fraction(*call.backends().Of(spec.backend), spec.members);
  }
  for (const auto& one : recycler_.Surplus(call, planned.unmatched, room, planned.shared)) {
    drop(EvictKey(*one));
  }
}

// Releases the old layout, if there is one, and the candidates that any member drops.
absl::StatusOr<Report> Layouts::Retire(Call& call, const RendezvousPtr& rendezvous,
                                       const Ballot& all, Planned& planned, Resources& claimed) {
  std::erase_if(planned.unmatched,
                [&](const auto& one) { return IsUnsound(*one, all) || all.MaxOf(EvictKey(*one)); });
  SharedList kept = planned.unmatched;
  for (auto& one : planned.shared) {
    if (one != nullptr && IsUnsound(*one, all)) one = nullptr;
    if (one != nullptr) kept.push_back(one);
  }
  for (const auto& one : table_.IdleAmong(rendezvous->members())) {
    if (std::ranges::count(kept, one) == 0) table_.EndIdleness(*one);
  }
  table_.MakeIdle(planned.unmatched,
                  [&](const Members&) -> const Rendezvous& { return *rendezvous; });
  const std::shared_ptr<Scope> scope = table_.layout();
  claimed = table_.ClaimWithUnused(scope ? Resources{scope} : Resources(), kept);
  Releaser::Order order = {.claimed = claimed, .spared = AsResources(kept)};
  if (!all.Balanced("candidates")) {
    order.forced = absl::AbortedError("a peer has aborted a communicator that was to be kept");
  }
  Report report = releaser_.Run(call, order);

  // A teardown that was forced on any rank has taken the kept ones there, so all let theirs go.
  Ballot ballot = call.NewBallot();
  ballot.Max("forced", report.forced.ok() ? 0 : 1);
  absl::StatusOr<Ballot> retired = call.Vote(rendezvous, std::move(ballot), report.error);
  if (!retired.ok() || retired->MaxOf("forced") == 1) {
    releaser_.RollBack(
        call, order.spared,
        retired.ok() ? absl::AbortedError("a peer's teardown was forced") : retired.status());
    COHORT_RETURN_IF_ERROR(retired.status());
    COHORT_RETURN_IF_ERROR(call.Vote({rendezvous}, absl::OkStatus()));
    std::ranges::fill(planned.shared, nullptr);
  }
  return report;
}

absl::Status Layouts::Initialize(Call& call, LayoutConfig config, const View& over,
                                 const Site& site) {
  const Members& ranks = over.members;
  if (!ranks.Contains(info_.rank) || ranks[0] < 0 || ranks[ranks.size() - 1] >= table_.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Initialize over ranks \"", ranks.ToString(), "\" was called on rank ", info_.rank, " of ",
        table_.size(), "; name ranks of this registry, and call it on those alone"));
  }
  const RendezvousPtr rendezvous = call.Meet(ranks);
  Ballot ballot = OpeningBallot(call);
  absl::StatusOr<Planned> planned =
      table_.layout() == nullptr
          ? PlanLayout(call, std::move(config), over, ballot)
          : absl::FailedPreconditionError("a layout is live; call Destroy first, or Reconfigure");
  if (planned.ok()) ProposeKeeping(call, ranks, *planned, ballot);
  table_.membership().Propose(ranks, ballot, over.order);
  COHORT_ASSIGN_OR_RETURN(const Ballot all,
                          VoteOnLayout(call, rendezvous, std::move(ballot), planned.status()));
  View view = table_.membership().Prepare(ranks, all, over.order);
  if (Resources claimed;
      all.MaxOf("drops") || !all.Balanced("drops") || !all.Balanced("candidates")) {
    COHORT_RETURN_IF_ERROR(Retire(call, rendezvous, all, *planned, claimed).status());
  }
  return Build(call, rendezvous, *std::move(planned), std::move(view), site);
}

absl::StatusOr<Report> Layouts::Reconfigure(Call& call, LayoutConfig config, const Site& site) {
  const RendezvousPtr rendezvous = call.Meet(table_.active());
  Ballot ballot = table_.WithLiveLayout(OpeningBallot(call));
  absl::StatusOr<Planned> planned = PlanLayout(call, std::move(config), table_.view(), ballot);
  if (planned.ok()) ProposeKeeping(call, table_.active(), *planned, ballot);
  COHORT_ASSIGN_OR_RETURN(const Ballot all,
                          VoteOnLayout(call, rendezvous, std::move(ballot), planned.status()));
  Resources claimed;
  COHORT_ASSIGN_OR_RETURN(Report report, Retire(call, rendezvous, all, *planned, claimed));
  COHORT_RETURN_IF_ERROR(
      Build(call, rendezvous, *std::move(planned), table_.membership().view(), site));
  AddRemainder(call, claimed, report);
  return report;
}

}  // namespace cohort::internal
