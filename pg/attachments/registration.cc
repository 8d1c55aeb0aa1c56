// Buffers and windows: one registration with each communicator of the groups.
#include <algorithm>

#include "pg/attachments/attachments.h"

namespace cohort::internal {
namespace {

// The groups that share one communicator, and their part of the attachment.
struct Target {
  std::shared_ptr<Communicator> communicator;
  GroupStates groups;
  std::shared_ptr<Registration> registration;
};

absl::StatusOr<std::vector<Target>> TargetsOf(const GroupStates& groups, Registration::Kind kind,
                                              void* buffer, size_t bytes, const Site& site) {
  std::vector<Target> targets;
  for (const auto& group : groups) {
    // Another thread's call may have released or suspended it since it was made.
    const std::shared_ptr<Communicator> made = group->shared->communicator();
    if (made == nullptr) return StaleError("the group has been released; find it again");
    auto target = std::ranges::find(targets, made, &Target::communicator);
    if (target == targets.end()) {
      target = targets.insert(target, {made, {}, made->NewRegistration(kind, buffer, bytes, site)});
    }
    target->groups.push_back(group);
  }
  return targets;
}

// Enrols the registration first, and adds it to `parts` whatever comes of it.
absl::Status Register(Call& call, const Target& target, const void* buffer, Resources& parts) {
  Resources needs = Joined(SymmetricMemoryAt(call.ledger(), buffer), target.groups);
  needs.push_back(target.communicator);
  COHORT_RETURN_IF_ERROR(call.ledger().Enrol(target.registration, std::move(needs)));
  parts.push_back(target.registration);
  return call.Run(absl::StrCat("registering memory with \"", target.communicator->name(), "\""),
                  [registration = target.registration] { return registration->Register(); });
}

absl::Status RegisterBufferOn(Call& call, MulticastBudget& budget, const Target& target,
                              const void* buffer, Resources& parts) {
  COHORT_RETURN_IF_ERROR(target.registration->Check());
  const SlotLease lease = budget.LeaseFor(*target.groups[0]->shared, CollectiveBackend::kBuffer);
  if (lease.slots > 0 && 1.0 * lease.slots / lease.members > budget.Room() + nvls::kSlack) {
    return budget.WithHolders(absl::ResourceExhaustedError(
        absl::StrCat("a buffer registered with \"", target.communicator->name(),
                     "\" takes a multicast slot, and the budget has none left; use it "
                     "unregistered, or raise nvls.reserve")));
  }
  COHORT_RETURN_IF_ERROR(Register(call, target, buffer, parts));
  call.ledger().Lease(*target.registration, lease);
  return absl::OkStatus();
}

absl::Status PrepareWindow(Call& call, MulticastBudget& budget, const RendezvousPtr& rendezvous,
                           const Target& target, size_t bytes) {
  Communicator& communicator = *target.communicator;
  Ballot ballot = call.NewBallot();
  ballot.Require("the group",
                 absl::StrCat(communicator.name(), " ", absl::Hex(communicator.spec().id)));
  ballot.Require("the window's size", absl::StrCat(bytes));
  absl::Status status = target.registration->Check();
  status.Update(communicator.Usable());
  status.Update(communicator.failure());
  COHORT_RETURN_IF_ERROR(call.Vote(rendezvous, std::move(ballot), status).status());
  if (communicator.has_window_slot()) return absl::OkStatus();

  const SlotLease lease = budget.LeaseFor(*target.groups[0]->shared, CollectiveBackend::kWindows);
  const MulticastBudget::Request request = {"the windows of " + communicator.name(),
                                            rendezvous->members(), lease.slots};
  COHORT_RETURN_IF_ERROR(
      budget.Reserve(call, rendezvous, {request}, /*keep_free=*/0, /*may_deny=*/false).status());
  call.ledger().Lease(communicator, lease);
  communicator.set_has_window_slot();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Resources> RegisterBuffer(Call& call, MulticastBudget& budget, Releaser& releaser,
                                         const GroupStates& groups, void* buffer, size_t bytes,
                                         const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const std::vector<Target> targets,
                          TargetsOf(groups, Registration::kBuffer, buffer, bytes, site));
  Resources parts;
  for (const Target& target : targets) {
    absl::Status status = RegisterBufferOn(call, budget, target, buffer, parts);
    if (status.ok()) continue;
    releaser.RollBack(call, parts, status);
    return status;
  }
  return parts;
}

absl::StatusOr<Resources> RegisterWindow(Call& call, MulticastBudget& budget, Releaser& releaser,
                                         const GroupStates& groups, void* buffer, size_t bytes,
                                         const Site& site) {
  COHORT_ASSIGN_OR_RETURN(const std::vector<Target> targets,
                          TargetsOf(groups, Registration::kWindow, buffer, bytes, site));
  // The groups differ in members, so news of a failure takes one vote for each to reach all. Ranks
  // may name different numbers of groups, so each rendezvous votes as often as any member needs.
  std::vector<RendezvousList> rounds;
  absl::Status status;
  for (const Target& target : targets) {
    const RendezvousPtr rendezvous = call.Meet(target.communicator->spec().members);
    Ballot ballot = call.NewBallot();
    ballot.Max("votes", std::ssize(targets));
    const absl::StatusOr<Ballot> all = call.Vote(rendezvous, std::move(ballot));
    status.Update(all.ok() ? PrepareWindow(call, budget, rendezvous, target, bytes) : all.status());
    const size_t votes = all.ok() ? *all->MaxOf("votes") : 1;
    rounds.resize(std::max(rounds.size(), votes));
    for (size_t i = 0; i < votes; ++i) rounds[i].push_back(rendezvous);
  }
  for (size_t i = 1; i < rounds.size(); ++i) status = call.Vote(rounds[i], status);
  COHORT_RETURN_IF_ERROR(status);

  Resources parts;
  for (const Target& target : targets) {
    if (status.ok()) status = Register(call, target, buffer, parts);
  }
  for (const RendezvousList& where : rounds) status = call.Vote(where, status);
  if (!status.ok()) return releaser.AbortAll(call, status);
  return parts;
}

}  // namespace cohort::internal
