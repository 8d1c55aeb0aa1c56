// Initialize and Reconfigure.
#include <algorithm>
#include <tuple>

#include "nvls/budget.h"
#include "pg/core/creation.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/slots.h"
#include "pg/core/teardown.h"
#include "pg/core/wire.h"
#include "topology/members_math.h"
#include "topology/plan.h"

namespace cohort::internal {
namespace {

// This rank's part of a layout, in the registry's ranks.
struct Planned {
  Layout layout;
  Plan plan;
  Links links;  // One for each planned communicator; null where none has been found to keep.
};

Backend BackendOf(const Core& core, const PlannedCommunicator& planned) {
  return planned.cpu ? Backend::kHost : core.info.backend;
}

// Adds the layout to the ballot.
absl::StatusOr<Planned> PlanLayout(Core& core, LayoutConfig config, const Members& ranks,
                                   Ballot& ballot) {
  const Recorder::Span span(*core.recorder, "planning");
  if (config.world.value_or(ranks.size()) != ranks.size()) {
    return absl::InvalidArgumentError(absl::StrCat("the layout is for a world of ", *config.world,
                                                   " ranks, but there are ", ranks.size(),
                                                   "; change it or leave it out"));
  }
  if (config.cpu_twins && !core.mailbox->transport()->has_host_backend()) {
    return absl::InvalidArgumentError("cpu_twins need the MPI bootstrap; use it, or turn them off");
  }
  config.world = ranks.size();
  std::optional<Planned> planned;
  COHORT_RETURN_IF_ERROR(CatchingExceptions([&]() -> absl::Status {  // Of the embedding rules.
    COHORT_ASSIGN_OR_RETURN(Layout layout, Layout::Create(std::move(config)));
    for (const auto& [field, value] : layout.Describe()) ballot.Require(field, value);
    Plan plan = MakePlan(layout, *ranks.PlaceOf(core.info.rank), core.options.sharing);
    planned = {std::move(layout), std::move(plan), {}};
    return absl::OkStatus();
  }));
  for (PlannedCommunicator& one : planned->plan.communicators)
    one.members = MembersMath::Select(ranks, one.members);
  planned->links.resize(planned->plan.communicators.size());
  return *std::move(planned);
}

std::shared_ptr<GroupState> DefaultOf(const Core& core, const Members& ranks) {
  for (const auto& group : Only<GroupState>(core.ledger.Live())) {
    if (group->origin == GroupState::kDefault && group->members() == ranks) return group;
  }
  return nullptr;
}

// The first vote on a new layout. Destroy spares the default group and Abort does not, so after a
// failure only some ranks may have it, and the rest would wait in Default alone. Then all end it.
absl::StatusOr<Ballot> VoteOnLayout(Session& session, const std::shared_ptr<Meeting>& meeting,
                                    Ballot ballot, const absl::Status& mine) {
  Core& core = session.core();
  const std::shared_ptr<GroupState> group = DefaultOf(core, meeting->members());
  const std::shared_ptr<Communicator> communicator = group ? group->link->communicator() : nullptr;
  if (group != nullptr) ballot.Max("has a default", 1);
  if (group == nullptr || (communicator && !communicator->failure().ok())) {
    ballot.Min("has no sound default", core.info.rank);
  }
  COHORT_ASSIGN_OR_RETURN(Ballot all, session.Vote(meeting, std::move(ballot), mine));
  const std::optional<int64_t> without = all.MinOf("has no sound default");
  if (!without || !all.MaxOf("has a default")) return all;
  TearDown(session,
           {.claimed = Claim(core, [&](const Resource& one) { return &one == group.get(); }),
            .forced = absl::AbortedError(
                absl::StrCat("the default group had failed or been aborted on rank ", *without))});
  COHORT_RETURN_IF_ERROR(session.Vote({meeting}, session.interruption()));
  return all;
}

absl::Status Build(Session& session, const std::shared_ptr<Meeting>& meeting, Planned planned,
                   const Site& site) {
  Core& core = session.core();
  Links fresh;
  for (size_t i = 0; i < planned.links.size(); ++i) {
    if (planned.links[i] != nullptr) continue;
    const PlannedCommunicator& one = planned.plan.communicators[i];
    planned.links[i] = fresh.emplace_back(NewLink(core,
                                                  {.name = one.name,
                                                   .site = site.text,
                                                   .members = one.members,
                                                   .backend = BackendOf(core, one),
                                                   .options = one.options,
                                                   .id = StableHash(meeting->id(), one.name)},
                                                  one.lane));
  }
  COHORT_ASSIGN_OR_RETURN(std::shared_ptr<Meeting> farewell,
                          Establish(session, meeting, fresh, core.options.nvls.reserve));

  core.ranks = meeting->members();
  for (const auto& group : Only<GroupState>(core.ledger.Live())) {
    if (group->origin == GroupState::kDefault) group->displaced = group->members() != core.ranks;
  }
  core.untold = {};
  ++core.layouts_made;
  for (size_t i = 0; i < planned.links.size(); ++i) {
    planned.links[i]->lane = planned.plan.communicators[i].lane;
    planned.links[i]->last_layout = core.layouts_made;
  }
  const auto scope = std::make_shared<Scope>(std::move(farewell), std::move(planned.layout));
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(scope));
  for (const PlannedGroup& group : planned.plan.groups) {
    const std::shared_ptr<Link>& link = planned.links[group.communicator];
    COHORT_RETURN_IF_ERROR(core.ledger.Enrol(
        std::make_shared<GroupState>(core, GroupState::kLayout, group.name, site.text, link),
        {link, scope}));
  }
  return absl::OkStatus();
}

// The links that go with the old layout unless they are kept, in an order that their members share.
Links Candidates(Core& core) {
  Links links = Only<Link>(core.ledger.Live());
  std::erase_if(links, [&](const auto& link) {
    return link->last_layout == 0 || link->alone() ||
           std::ranges::any_of(Only<GroupState>(core.ledger.UsersOf(*link)), [](const auto& group) {
             return group->origin != GroupState::kLayout;
           });
  });
  SortAlike(links);
  return links;
}

// Moves the candidates that the plan can use into it. All members of a link hold it and plan its
// members alike, so they match alike.
void Match(const Core& core, Links& candidates, Planned& planned) {
  for (size_t i = 0; i < planned.links.size(); ++i) {
    const PlannedCommunicator& wanted = planned.plan.communicators[i];
    const auto match = std::ranges::find_if(candidates, [&](const auto& link) {
      return link->spec.members == wanted.members &&
             link->spec.backend == BackendOf(core, wanted) &&
             SharingKey(link->spec.options) == SharingKey(wanted.options) &&
             (link->spec.options.nvls_priority < 0) == (wanted.options.nvls_priority < 0);
    });
    if (match == candidates.end()) continue;
    planned.links[i] = *match;
    candidates.erase(match);
  }
}

std::string UnsoundKey(const Link& link) { return absl::StrCat("unsound ", link.spec.id); }
std::string EvictKey(const Link& link) { return absl::StrCat("evict ", link.spec.id); }

// Ranks hold different numbers of links, so each says which it would drop, and all drop those.
void VoteOnLinks(Core& core, const Planned& planned, Links unmatched, Ballot& ballot) {
  for (const auto& link : Candidates(core)) {
    const std::shared_ptr<Communicator> communicator = link->communicator();
    if (link->sleep != Link::Sleep::kAwake || (communicator && !communicator->failure().ok())) {
      ballot.Max(UnsoundKey(*link), 1);
    }
  }
  const auto slot_share = [&](const Members& members, Backend backend) {
    if (!core.info.nvls.ok() || backend != Backend::kNccl) return 0.0;
    const int local = LocalMembers(core, members);
    return 1.0 * nvls::CommunicatorSlots(core.gpu->nccl->version, local) / local;
  };
  // An idle communicator must not cost a new one its NVLS.
  double room = 0;
  if (core.info.nvls.ok()) {
    room = FreeSlotShare(core) - 1.0 * core.options.nvls.reserve / core.domain.size();
  }
  for (size_t i = 0; i < planned.links.size(); ++i) {
    const PlannedCommunicator& wanted = planned.plan.communicators[i];
    if (planned.links[i] == nullptr) room -= slot_share(wanted.members, BackendOf(core, wanted));
  }
  std::ranges::stable_sort(unmatched, {}, [](const auto& link) {
    return std::tuple(link->communicator() != nullptr, link->last_layout);
  });
  for (int64_t left = std::ssize(unmatched); const auto& link : unmatched) {
    const bool in_the_way = room < -1e-3 && link->binds_multicast;
    if (left <= core.options.keep_idle && !in_the_way && link->communicator() != nullptr) continue;
    ballot.Max(EvictKey(*link), 1);
    if (link->binds_multicast) room += slot_share(link->spec.members, link->spec.backend);
    --left;
  }
}

void SetIdle(Link& link, bool idle) {
  link.idle = idle;
  if (const auto communicator = link.communicator()) communicator->set_idle(idle);
}

}  // namespace

absl::Status Initialize(Core& core, LayoutConfig config, const Members& ranks, const Site& site) {
  Session session(core, "Initialize");
  COHORT_RETURN_IF_ERROR(session.refusal());
  if (!ranks.Contains(core.info.rank) || ranks[0] < 0 ||
      ranks[ranks.size() - 1] >= core.info.size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Initialize over ranks \"", ranks.ToString(), "\" was called on rank ", core.info.rank,
        " of ", core.info.size, "; name ranks of this registry, and call it on those alone"));
  }
  const std::shared_ptr<Meeting> meeting = session.Meet(ranks);
  Ballot ballot = OpeningBallot(session);
  absl::StatusOr<Planned> planned =
      LayoutScope(core) == nullptr
          ? PlanLayout(core, std::move(config), ranks, ballot)
          : absl::FailedPreconditionError("a layout is live; call Destroy first, or Reconfigure");
  COHORT_RETURN_IF_ERROR(
      VoteOnLayout(session, meeting, std::move(ballot), planned.status()).status());
  return Build(session, meeting, *std::move(planned), site);
}

absl::StatusOr<Report> Reconfigure(Core& core, LayoutConfig config, const Site& site) {
  Session session(core, "Reconfigure");
  COHORT_RETURN_IF_ERROR(session.refusal());
  const std::shared_ptr<Meeting> meeting = session.Meet(core.ranks);
  Ballot ballot = WithLiveLayout(core, OpeningBallot(session));
  const std::shared_ptr<Scope> scope = LayoutScope(core);
  absl::StatusOr<Planned> planned = PlanLayout(core, std::move(config), core.ranks, ballot);
  Links unmatched = Candidates(core);
  if (planned.ok()) {
    Match(core, unmatched, *planned);
    VoteOnLinks(core, *planned, unmatched, ballot);
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all,
                          VoteOnLayout(session, meeting, std::move(ballot), planned.status()));

  Links kept;
  for (auto& link : planned->links) {
    if (link != nullptr && all.MaxOf(UnsoundKey(*link))) link = nullptr;
    if (link != nullptr) kept.push_back(link);
  }
  std::erase_if(unmatched, [&](const auto& link) {
    return all.MaxOf(UnsoundKey(*link)) || all.MaxOf(EvictKey(*link));
  });
  kept.insert(kept.end(), unmatched.begin(), unmatched.end());
  // Until the new layout stands nothing counts as idle, so that a failure takes these too.
  for (const auto& link : Candidates(core)) SetIdle(*link, false);
  const Resources claimed =
      Claim(core, [&](const Resource& resource) { return &resource == scope.get(); }, kept);
  Report report = TearDown(session, {.claimed = claimed, .kept = kept});

  // A teardown that was forced on any rank has taken the kept links there, so all let theirs go.
  ballot = session.NewBallot();
  ballot.Max("forced", report.forced.ok() ? 0 : 1);
  absl::StatusOr<Ballot> retired = session.Vote(meeting, std::move(ballot), report.error);
  if (!retired.ok() || retired->MaxOf("forced") == 1) {
    const absl::Status cause =
        retired.ok() ? absl::AbortedError("a peer's teardown was forced") : retired.status();
    AbortUnusedLinks(session, cause);
    COHORT_RETURN_IF_ERROR(retired.status());
    COHORT_RETURN_IF_ERROR(session.Vote({meeting}, absl::OkStatus()));
    std::ranges::fill(planned->links, nullptr);
    unmatched.clear();
  }
  COHORT_RETURN_IF_ERROR(Build(session, meeting, *std::move(planned), site));
  for (const auto& link : unmatched) SetIdle(*link, true);
  AddRemainder(session, claimed, report);
  return report;
}

}  // namespace cohort::internal
