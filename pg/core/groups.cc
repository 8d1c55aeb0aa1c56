// Groups outside a layout, and the calls that concern all groups.
#include <algorithm>

#include "pg/core/creation.h"
#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/teardown.h"
#include "pg/core/wire.h"
#include "topology/members_math.h"
#include "topology/plan.h"

namespace cohort::internal {
namespace {

absl::StatusOr<Members> OwnMembers(const Session& session, absl::Span<const int> ranks) {
  const Registry::Info& info = session.core().info;
  const std::string where = absl::StrCat(session.call(), " on rank ", info.rank, ": ");
  absl::StatusOr<Members> members = Members::Of(ranks);
  COHORT_RETURN_IF_ERROR(Reworded(where, members.status()));
  if (!members->Contains(info.rank)) {
    return absl::InvalidArgumentError(absl::StrCat(where, "it is not among the members \"",
                                                   members->ToString(),
                                                   "\"; make the call on members alone"));
  }
  if (const int last = (*members)[members->size() - 1]; last >= info.size) {
    return absl::InvalidArgumentError(absl::StrCat(
        where, "there is no rank ", last, "; the registry's ranks are 0 to ", info.size - 1));
  }
  return members;
}

absl::Status CheckBackend(const Core& core, Backend backend) {
  if (backend == Backend::kHost ? core.mailbox->transport()->has_host_backend()
                                : backend == core.info.backend) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      backend == Backend::kHost
          ? "a CPU group needs the MPI bootstrap; create the registry with it"
          : "the registry runs on the host backend; create it with the NCCL backend");
}

// A live link that the new group could share.
std::shared_ptr<Link> Shareable(const Core& core, const CommunicatorSpec& wanted,
                                const std::string& lane) {
  if (lane.empty() || core.options.sharing == Sharing::kNone) return nullptr;
  for (const auto& link : Only<Link>(core.ledger.Live())) {
    const bool in_lane = core.options.sharing == Sharing::kAll
                             ? !link->lane.empty() || link->last_layout > 0
                             : link->lane == lane;
    const std::shared_ptr<Communicator> communicator = link->communicator();
    if (in_lane && !link->idle && link->sleep == Link::Sleep::kAwake &&
        link->spec.members == wanted.members && link->spec.backend == wanted.backend &&
        SharingKey(link->spec.options) == SharingKey(wanted.options) &&
        (communicator == nullptr || communicator->failure().ok())) {
      return link;
    }
  }
  return nullptr;
}

absl::StatusOr<Group> MakeGroup(Session& session, const Members& members, const GroupSpec& spec,
                                GroupState::Origin origin, const Site& site) {
  Core& core = session.core();
  const std::shared_ptr<Meeting> meeting = session.Meet(members);
  const absl::StatusOr<GroupOptions> options = CheckedOptions(spec.options);
  CommunicatorSpec wanted{.name = spec.name,
                          .site = site.text,
                          .members = members,
                          .backend = spec.cpu ? Backend::kHost : core.info.backend,
                          .options = options.value_or(GroupOptions())};
  absl::Status status = options.status();
  status.Update(CheckBackend(core, wanted.backend));
  Ballot ballot = OpeningBallot(session);
  ballot.Require("the group's name", spec.name);
  ballot.Require("the group's lane", spec.lane.empty() ? "none" : spec.lane);
  ballot.Require("the group's backend", std::string(BackendName(wanted.backend)));
  ballot.Require("the group's options", SharingKey(wanted.options));
  ballot.Require("the group's nvls_priority", absl::StrCat(wanted.options.nvls_priority));
  // What one rank happens to hold decides nothing: all must offer the very same link.
  std::shared_ptr<Link> link = Shareable(core, wanted, spec.lane);
  const int64_t offer = link ? static_cast<int64_t>(link->spec.id >> 2) + 1 : 0;
  ballot.Max("highest offer", offer);
  ballot.Min("lowest offer", offer);
  for (const auto& other : Only<GroupState>(core.ledger.Live())) {
    if (other->name() != spec.name || other->members() != members) continue;
    ballot.Max("namesake", other->namesake);
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all, session.Vote(meeting, std::move(ballot), status));

  wanted.id = StableHash(meeting->id(), spec.name);
  Links fresh;
  if (link == nullptr || all.MaxOf("highest offer") != all.MinOf("lowest offer")) {
    link = fresh.emplace_back(NewLink(core, wanted, spec.lane));
  }
  COHORT_ASSIGN_OR_RETURN(std::shared_ptr<Meeting> farewell, Establish(session, meeting, fresh, 0));
  auto group = std::make_shared<GroupState>(core, origin, spec.name, site.text, link);
  group->namesake = all.MaxOf("namesake").value_or(0) + 1;
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(group, {link}));
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(std::make_shared<Scope>(std::move(farewell)), {group}));
  return Handles::Of(std::move(group));
}

std::optional<Group> LiveDefault(const Core& core) {
  for (const auto& group : Only<GroupState>(core.ledger.Live())) {
    if (group->origin == GroupState::kDefault && !group->displaced) return Handles::Of(group);
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Group> NewGroup(Core& core, absl::Span<const int> ranks, const GroupSpec& spec,
                               const Site& site) {
  Session session(core, "NewGroup");
  COHORT_RETURN_IF_ERROR(session.refusal());
  COHORT_ASSIGN_OR_RETURN(const Members members, OwnMembers(session, ranks));
  return MakeGroup(session, members, spec, GroupState::kFurther, site);
}

absl::StatusOr<Group> DefaultGroup(Core& core, const Site& site) {
  if (std::optional<Group> group = LiveDefault(core)) return *std::move(group);
  Session session(core, "Default");
  COHORT_RETURN_IF_ERROR(session.refusal());
  if (std::optional<Group> group = LiveDefault(core)) return *std::move(group);
  return MakeGroup(session, core.ranks, {.name = "default"}, GroupState::kDefault, site);
}

absl::StatusOr<Group> Borrow(Core& core, NativeCommunicator native, absl::Span<const int> ranks,
                             std::string name, const Site& site) {
  Session session(core, "Borrow");
  COHORT_RETURN_IF_ERROR(session.refusal());
  COHORT_ASSIGN_OR_RETURN(const Members members, OwnMembers(session, ranks));
  COHORT_RETURN_IF_ERROR(CheckBackend(core, native.backend));
  if (native.backend == Backend::kNccl && native.handle == 0) {
    return absl::InvalidArgumentError("Borrow was given a null communicator; pass a live one");
  }
  const std::shared_ptr<Link> link =
      NewLink(core,
              {.name = name,
               .site = site.text,
               .members = members,
               .backend = native.backend,
               .id = StableHash(MembersMath::Fingerprint(members), name),
               .borrowed = native.handle},
              "");
  const std::shared_ptr<Communicator> communicator = NewCommunicator(core, link);
  absl::Status status = session.Run(
      "checking the communicator", [communicator] { return communicator->Create({}); },
      /*touches_host=*/native.backend == Backend::kHost);
  if (!status.ok()) {
    AbortUnusedLinks(session, status);
    return status;
  }
  link->set_communicator(communicator);
  auto group =
      std::make_shared<GroupState>(core, GroupState::kBorrowed, std::move(name), site.text, link);
  COHORT_RETURN_IF_ERROR(core.ledger.Enrol(group, {link}));
  return Handles::Of(std::move(group));
}

// Not ncclCommShrink: that needs the parent alive, and the watchdog has usually aborted it by now.
absl::StatusOr<Group> Shrink(Core& core, const GroupState& group, const Members& lost,
                             const Site& site) {
  Session session(core, "Shrink");
  COHORT_RETURN_IF_ERROR(session.refusal());
  std::vector<int> survivors = group.members().ToVector();
  std::erase_if(survivors, [&](int rank) { return lost.Contains(rank); });
  COHORT_ASSIGN_OR_RETURN(const Members members, OwnMembers(session, survivors));

  const std::vector<int> lost_ranks = lost.ToVector();
  const auto holds_lost = [&](const Members& some) {
    return std::ranges::any_of(lost_ranks, [&](int rank) { return some.Contains(rank); });
  };
  const absl::Status cause = absl::AbortedError(
      absl::StrCat("rank ", core.info.rank, " took ", RanksText(lost), " for lost"));
  // What is left of the layout works on, but its members can no longer all meet to release it.
  if (const auto scope = LayoutScope(core); scope && holds_lost(scope->farewell->members())) {
    scope->farewell->Leave(cause);
  }
  const Resources claimed = Claim(core, [&](const Resource& resource) {
    const auto* link = dynamic_cast<const Link*>(&resource);
    return link != nullptr && holds_lost(link->spec.members);
  });
  TearDown(session, {.claimed = claimed, .forced = cause});
  const CommunicatorSpec& old = group.link->spec;
  return MakeGroup(
      session, members,
      {.name = group.name(), .options = old.options, .cpu = old.backend == Backend::kHost},
      GroupState::kFurther, site);
}

absl::Status WarmUp(Core& core) {
  Session session(core, "WarmUp");
  COHORT_RETURN_IF_ERROR(session.refusal());
  const std::shared_ptr<Meeting> meeting = session.Meet(core.ranks);
  COHORT_RETURN_IF_ERROR(
      session.Vote(meeting, WithLiveLayout(core, OpeningBallot(session))).status());
  Links links = LinksOfAllRanks(core);
  std::erase_if(links, [](const auto& link) {
    return link->alone() || link->idle || link->spec.borrowed || link->sleep != Link::Sleep::kAwake;
  });

  Links unmade = links;
  std::erase_if(unmade, [](const auto& link) { return link->communicator() != nullptr; });
  COHORT_RETURN_IF_ERROR(MakeCommunicators(session, meeting, unmade));

  std::vector<std::shared_ptr<Communicator>> communicators;
  for (const auto& link : links) communicators.push_back(link->communicator());
  const absl::Status verdict = session.Vote({meeting}, Connect(session, communicators));
  return verdict.ok() ? verdict : AbortAll(session, verdict);
}

absl::Status RollCall(Core& core) {
  Session session(core, "RollCall", Session::kRollCall);
  COHORT_RETURN_IF_ERROR(session.refusal());
  return session.Vote({session.Meet(core.ranks, "roll call")}, absl::OkStatus());
}

}  // namespace cohort::internal
