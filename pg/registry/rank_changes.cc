#include "pg/registry/rank_changes.h"

#include <algorithm>
#include <set>

#include "absl/strings/strip.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"
#include "pg/lifecycle/drain.h"
#include "pg/registry/layout_wire.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

constexpr std::string_view kPlanKey = "layout ";

// All groups of a kind have one id, and each is judged by itself.
std::string SoundKey(const SharedCommunicator& shared) {
  return absl::StrCat("sound ", shared.spec().id ^ MembersMath::Fingerprint(shared.spec().members));
}

absl::StatusOr<Layout> LayoutOver(int places, LayoutConfig config) {
  config.world = places;
  absl::StatusOr<Layout> layout;
  // The config's embedding rules are the caller's code, and may throw.
  COHORT_RETURN_IF_ERROR(
      CatchingExceptions([&] { return (layout = Layout::Create(std::move(config))).status(); }));
  return layout;
}

absl::StatusOr<std::optional<int>> PlacesFor(const std::optional<LayoutConfig>& layout) {
  if (!layout) return std::nullopt;
  if (layout->world.value_or(1) > 0) return layout->world.value_or(Assembly::kAllPresent);
  return absl::InvalidArgumentError(absl::StrCat("the layout's world is ", *layout->world,
                                                 "; make it 1 or more, or leave it out"));
}

// One that a caller has given wins over the latest that was made.
std::optional<LayoutConfig> AgreedLayout(const Ballot& plans) {
  std::optional<std::string_view> chosen;
  int64_t weight = -1;
  for (const auto& [key, given] : plans.maxima()) {
    if (given <= weight) continue;
    chosen = absl::StripPrefix(key, kPlanKey);
    weight = given;
  }
  return chosen ? std::optional(DecodeLayout(*chosen)) : std::nullopt;
}

// After trouble, members may have stopped at different calls, which PledgeInStep cannot see on a
// raw handle. They must also hold the same farewell for it.
std::optional<uint64_t> TokenIfSound(const Ledger& ledger, const SharedCommunicator& shared,
                                     bool troubled) {
  const std::shared_ptr<Communicator> communicator = shared.communicator();
  if (shared.failed() || communicator->cut_short_by() >= 0) return std::nullopt;
  if (troubled && communicator->exposed()) return std::nullopt;
  Writer facts;
  for (const auto& scope : Only<Scope>(ledger.UsersOf(shared))) {
    facts.Int(static_cast<int64_t>(scope->farewell->id()));
  }
  return StableHash(communicator->spec().id, facts.Take());
}

void Append(const Report& more, Report& report) {
  std::ranges::copy(more.items, std::back_inserter(report.items));
  report.forced.Update(more.forced);
  report.error.Update(more.error);
  if (report.verified.value_or(absl::OkStatus()).ok()) report.verified = more.verified;
}

}  // namespace

Assembly::Wish RankChanges::WishOf(const Call& call, const Request& request, bool troubled) {
  Assembly::Wish wish = {.troubled = troubled,
                         .leaving = request.role == kLeave,
                         .places = *PlacesFor(request.layout),
                         .sees_strangers = admissions_.SeesStrangers()};
  const Members members = Among(table_.active(), roster_.present());
  if (request.role == kAdmit && !members.empty() && members[0] == call.rank()) {
    wish.joiners = admissions_.Applicants(call);
  }
  // A spare's latest layout may be an old one.
  const bool knows = request.role != kStandBy && request.role != kJoin;
  if (!knows || (!request.layout && !layouts_.latest())) return wish;
  wish.plan = [given = request.layout.has_value(),
               config = request.layout ? *request.layout : *layouts_.latest()](int places,
                                                                               Ballot& ballot) {
    const absl::StatusOr<Layout> layout = LayoutOver(places, config);
    if (layout.ok()) ballot.Max(absl::StrCat(kPlanKey, EncodeLayout(*layout)), given ? 1 : 0);
    return given ? layout.status() : absl::OkStatus();
  };
  return wish;
}

bool RankChanges::IsOutgoing(const SharedCommunicator& shared) const {
  const View view = table_.view();
  const CommunicatorSpec& spec = shared.spec();
  if (!AllAmong(spec.members, view.members)) return true;
  if (spec.is_parent) return spec.members != view.members;
  const auto is_default = [](const auto& group) { return group->origin == GroupState::kDefault; };
  return std::ranges::any_of(table_.GroupsOf(shared), is_default) &&
         (spec.members != view.members || spec.order != view.order);
}

absl::Status RankChanges::Retire(Call& call, const Assembly::Outcome& met, Report& report) {
  const RendezvousPtr& rendezvous = met.rendezvous;
  const Members& present = rendezvous->members();
  const Members lost = Without(met.before.members, present);
  const absl::Status cause =
      lost.empty() ? absl::AbortedError("the job is recovering from a fault")
                   : absl::AbortedError(absl::StrCat("the job goes on without ", RanksText(lost)));
  if (met.troubled) faults_.FailStalled(Upheaval(cause));

  Ballot ballot = call.NewBallot();
  const SharedList everything = table_.shared();
  std::set<std::shared_ptr<SharedCommunicator>> unsound;
  for (const auto& shared : everything) {
    const Members& members = shared->spec().members;
    if (shared->failed() || !AllAmong(members, present)) unsound.insert(shared);
    if (unsound.contains(shared) || !shared->communicator() || shared->spec().borrowed) continue;
    const std::optional<uint64_t> token = TokenIfSound(call.ledger(), *shared, met.troubled);
    if (!token) {
      unsound.insert(shared);
      continue;
    }
    ballot.Pledge(SoundKey(*shared), *token, members);
    ballot.Pledge("all", *token, members);
    if (met.troubled) PledgeInStep(*shared->communicator(), SoundKey(*shared), ballot);
  }
  const std::shared_ptr<Scope> scope = table_.layout();
  if (scope) ballot.Pledge("all", scope->farewell->id(), scope->farewell->members());
  if (!unsound.empty()) ballot.Max("unsound", 1);
  COHORT_ASSIGN_OR_RETURN(const Ballot all, call.Vote(rendezvous, std::move(ballot)));

  const bool broken = met.troubled || all.MaxOf("unsound") || !all.Balanced("all");
  std::set<std::shared_ptr<SharedCommunicator>> ended;
  std::ranges::copy_if(everything, std::inserter(ended, ended.end()), [&](const auto& one) {
    return unsound.contains(one) || !all.Balanced(SoundKey(*one)) || IsOutgoing(*one) ||
           (broken && one->in_family());
  });
  SharedList kept = layouts_.Candidates(table_.active());
  std::erase_if(kept, [&](const auto& one) { return ended.contains(one) || !one->communicator(); });
  table_.MakeIdle(kept, [&](const Members&) -> const Rendezvous& { return *rendezvous; });

  Resources roots(ended.begin(), ended.end());
  if (scope) roots.push_back(scope);
  Releaser::Order order = {.claimed = table_.ClaimWithUnused(roots)};
  if (broken) {
    order.forced = cause;
  } else {
    order.where = {rendezvous};
  }
  Report retired = releaser_.Run(call, order);
  const absl::Status spoilt = broken ? absl::OkStatus() : retired.forced;
  releaser_.AddUnreported(call, retired);
  Append(retired, report);
  if (!spoilt.ok()) return Upheaval(spoilt);
  call.Attend(rendezvous);  // A teardown lets go of its rendezvous.
  return call.Vote({rendezvous}, absl::OkStatus());
}

absl::StatusOr<bool> RankChanges::Try(Call& call, const Request& request, Progress& progress) {
  const absl::StatusOr<Assembly::Outcome> met =
      call.Assemble(table_.membership(), WishOf(call, request, progress.troubled));
  table_.PublishChange(roster_.size());
  COHORT_RETURN_IF_ERROR(met.status());
  if (!progress.before) progress.before = met->before;
  if (met->kind == Assembly::Outcome::kAdmitted) return false;
  if (met->kind == Assembly::Outcome::kStrangers) {
    COHORT_RETURN_IF_ERROR(admissions_.Introduce(call, met->rendezvous));
    return request.role == kJoin;
  }
  const bool rebuild = met->kind == Assembly::Outcome::kRebuild;
  if (rebuild) {
    progress.troubled = true;  // If it fails from here on.
    progress.change.rebuilt = true;
    COHORT_RETURN_IF_ERROR(Retire(call, *met, progress.change.report));
    faults_.Recovered();
  }
  for (const int rank : met->leaving.ToVector()) {
    roster_.Dismiss(rank, Now());
    progress.left.push_back(rank);
  }
  call.ForgetAll();  // A spare's loss is no longer this call's concern.
  if (!rebuild || !table_.active().Contains(call.rank())) return true;

  std::optional<LayoutConfig> layout = AgreedLayout(met->plans);
  if (request.layout) layout = request.layout;  // So that Initialize tells if ranks disagree.
  if (!layout && layouts_.latest()) layout = layouts_.latest();
  if (!layout) return true;
  layout->world = table_.active().size();
  COHORT_RETURN_IF_ERROR(layouts_.Initialize(call, *layout, table_.view(), request.site));
  return true;
}

absl::StatusOr<Registry::Change> RankChanges::Run(Call& call, const Request& request) {
  COHORT_RETURN_IF_ERROR(PlacesFor(request.layout).status());
  const Faults::Handover handover(faults_);
  const auto summon = [&] {
    const bool must = Assembly::MustSummon(table_.membership(), call.rank());
    if (must) roster_.Summon();
    return must;
  };
  Progress progress;
  progress.troubled = table_.active().Contains(call.rank()) &&
                      (request.role == kRecover || faults_.disturbed() ||
                       std::ranges::any_of(table_.shared(), &SharedCommunicator::failed) ||
                       !AllAmong(table_.active(), roster_.present()));
  if (progress.troubled) summon();
  while (true) {
    const absl::StatusOr<bool> over = Try(call, request, progress);
    call.ForgetAll();
    if (over.value_or(false)) break;
    if (over.ok()) continue;
    const absl::Status& failure = over.status();
    progress.troubled |= IsUpheaval(failure);
    const bool summoned = progress.troubled && summon();
    // The others are told that they lack a rank for its place, and may come again with fewer.
    const Members named = AbsentRanks(failure);
    const bool kept_waiting = request.role == kLeave && absl::IsFailedPrecondition(failure) &&
                              named.Contains(call.rank()) && named != table_.active();
    const bool in_vain =
        !roster_.Standing().ok() || !call.interruption().ok() || Now() >= call.deadline().work();
    const bool expected = summoned || (request.role != kStandBy && request.role != kJoin);
    if (in_vain || !(kept_waiting || (IsUpheaval(failure) && expected))) return failure;
  }
  Registry::Change change = Describe(std::move(progress));
  if (change.rebuilt) AddRemainder(call, {}, change.report);
  return change;
}

absl::StatusOr<Registry::Change> RankChanges::RunUnwatched(Call& call, const Request& request,
                                                           const Members& lost) {
  const View before = table_.view();
  const Members survivors = Without(before.members, lost);
  if (!table_.membership().IsQuorum(survivors)) return NoQuorum(survivors, lost);
  COHORT_ASSIGN_OR_RETURN(const std::optional<int> places, PlacesFor(request.layout));
  COHORT_ASSIGN_OR_RETURN(const View next,
                          Reseat(before, survivors, places.value_or(before.members.size())));
  std::optional<LayoutConfig> layout = request.layout ? request.layout : layouts_.latest();
  if (!layout) return absl::FailedPreconditionError("no layout was ever made; give Recover one");
  layout->world = next.members.size();
  if (next.members.Contains(call.rank())) {
    COHORT_RETURN_IF_ERROR(layouts_.Initialize(call, *layout, next, request.site));
  } else {
    table_.membership().Commit({before.number + 1, next.members, next.order});
  }
  table_.PublishChange(table_.size());
  Registry::Change change = Describe({.before = before, .left = {}, .change = {}});
  change.rebuilt = true;
  change.lost = lost;
  return change;
}

Registry::Change RankChanges::Describe(Progress progress) const {
  const View view = table_.view();
  const Members& before = progress.before->members;
  Registry::Change change = std::move(progress.change);
  change.place = view.PlaceOf(mailbox_.rank());
  change.places = view.Places();
  change.spares = view.spares;
  const Members gone = Without(Without(before, view.members), view.spares);
  std::ranges::sort(progress.left);
  progress.left.erase(std::ranges::unique(progress.left).begin(), progress.left.end());
  change.lost = Without(gone, *Members::Of(progress.left));
  change.left = Without(gone, change.lost);
  change.entered = Without(view.members, before);
  change.silence = std::max(Now() - roster_.LastSeen(change.lost), absl::ZeroDuration());
  return change;
}

}  // namespace cohort::internal
