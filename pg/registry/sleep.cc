#include "pg/registry/sleep.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "pg/coordination/errors.h"
#include "pg/lifecycle/drain.h"

namespace cohort::internal {
namespace {

using Sleep = SharedCommunicator::Sleep;

bool HasHostBackend(const Call& call) { return call.backends().Of(Backend::kHost) != nullptr; }

absl::Status CheckOutsideFamily(const SharedCommunicator& shared) {
  if (!shared.in_family()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("NCCL cannot suspend \"", shared.name(),
                   "\", which is in a warm lane; suspend with kReleaseCommunicators"));
}

absl::Status CheckReleasable(const Call& call, const GroupTable& table,
                             const SharedCommunicator& shared) {
  const std::shared_ptr<Communicator> communicator = shared.communicator();
  if (shared.alone() || communicator == nullptr) return absl::OkStatus();
  const char* obstacle = communicator->exposed() ? "its raw handle" : nullptr;
  if (shared.parent() && !AllAmong(shared.parent()->spec().members, table.active())) {
    obstacle = "a parent that spans more than the layout's ranks";
  }
  for (const auto& group : table.GroupsOf(shared)) {
    for (const auto& user : call.ledger().UsersOf(*group)) {
      if (!user->policy().pins_communicator) continue;
      obstacle = user->Is<Registration>() ? "a registered buffer or window" : "a CUDA graph";
    }
  }
  if (obstacle == nullptr) return CheckNoGraphs(call, {communicator});
  return absl::FailedPreconditionError(absl::StrCat(
      "the communicator of \"", shared.name(), "\" cannot be made again behind ", obstacle,
      "; release that first, leave the group out, or suspend with kKeepCommunicators"));
}

// Makes one collective call on each communicator, and votes. A communicator on which it may have
// been made by only some members is of no more use.
absl::Status OnEach(Call& call, Releaser& releaser, const RendezvousPtr& rendezvous,
                    const Communicators& all, std::string_view verb,
                    absl::Status (Communicator::*method)()) {
  Works works;
  for (const auto& one : all) {
    works.push_back(call.Start(absl::StrCat(verb, " \"", one->name(), "\""),
                               std::bind_front(method, one), WorkerPool::kInTurn));
  }
  const absl::Status verdict = call.Vote({rendezvous}, call.Await(works));
  return verdict.ok() ? verdict : releaser.AbortAll(call, verdict);
}

}  // namespace

absl::Status WarmUp(Call& call, GroupTable& table, CommunicatorFactory& factory,
                    Releaser& releaser) {
  const RendezvousPtr rendezvous = call.Meet(table.active());
  SharedList list = table.SharedAmongActive();
  std::erase_if(list, [](const auto& one) {
    return one->alone() || one->idle() || one->spec().is_parent || one->spec().borrowed ||
           !one->awake();
  });
  SharedList unmade = list;
  std::erase_if(unmade, [](const auto& one) { return one->communicator() != nullptr; });
  Ballot ballot = table.WithLiveLayout(OpeningBallot(call));
  for (const auto& one : unmade) {
    if (one->deferral() != SharedCommunicator::Deferral::kUnsettled) continue;
    ballot.Max("unsettled", 1);
    ballot.Pledge("deferred", DigestOfGroup(one->lane(), one->spec()), one->spec().members);
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all, call.Vote(rendezvous, std::move(ballot)));
  if (!all.Balanced("deferred")) {
    return absl::InvalidArgumentError(
        "ranks disagree in WarmUp on a deferred group; all its members must make it, with one "
        "name, lane, order and set of options. With the option lazy off, NewGroup tells which");
  }
  COHORT_RETURN_IF_ERROR(factory.MakeLazy(call, rendezvous, {unmade, HasHostBackend(call)},
                                          all.MaxOf("unsettled").has_value()));

  Communicators communicators;
  for (const auto& one : list) communicators.push_back(one->communicator());
  const absl::Status verdict =
      call.Vote({rendezvous}, CommunicatorFactory::Connect(call, communicators));
  return verdict.ok() ? verdict : releaser.AbortAll(call, verdict);
}

absl::StatusOr<Report> Suspend(Call& call, GroupTable& table, Releaser& releaser,
                               Registry::SuspendMode mode, absl::Span<const std::string> names) {
  const RendezvousPtr rendezvous = call.Meet(table.active());
  const auto named = [&](const auto& group) {
    return std::ranges::count(names, group->name()) > 0;
  };
  SharedList list = table.SharedAmongActive();
  std::erase_if(list, [&](const auto& one) {
    return !one->on_gpu() || one->spec().borrowed || !one->awake() ||
           !(names.empty() || std::ranges::any_of(table.GroupsOf(*one), named));
  });
  const bool keep = mode == Registry::kKeepCommunicators;
  absl::Status status = keep ? call.backends().primary()->CanSuspend() : absl::OkStatus();
  for (const auto& one : list) {
    if (status.ok()) status = keep ? CheckOutsideFamily(*one) : CheckReleasable(call, table, *one);
  }
  Ballot ballot = table.WithLiveLayout(call.NewBallot());
  ballot.Require("the mode", keep ? "kKeepCommunicators" : "kReleaseCommunicators");
  ballot.Require("the list of groups", names.empty() ? "all" : absl::StrJoin(names, ","));
  for (const auto& group : table.groups()) {
    if (named(group)) ballot.Max(group->name(), 1);
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all, call.Vote(rendezvous, std::move(ballot), status));
  for (const std::string& name : names) {
    if (all.MaxOf(name)) continue;
    return absl::NotFoundError(
        absl::StrCat("Suspend: no rank has a group \"", name, "\"; groups() lists the names"));
  }

  Communicators communicators;
  for (const auto& one : list) {
    const std::shared_ptr<Communicator> made = one->alone() ? nullptr : one->communicator();
    one->set_sleep(!made ? Sleep::kUnmade : keep ? Sleep::kSuspended : Sleep::kReleased);
    if (made) communicators.push_back(made);
  }
  Report report;
  Resources claimed;
  if (keep) {
    const absl::Status drained = call.Vote({rendezvous}, Drain(call, communicators));
    if (!drained.ok()) return releaser.AbortAll(call, drained);
    COHORT_RETURN_IF_ERROR(
        OnEach(call, releaser, rendezvous, communicators, "suspending", &Communicator::Suspend));
  } else {
    claimed = call.ledger().Claim(AsResources(communicators));
    report = releaser.Run(call, {.claimed = claimed, .where = {rendezvous}});
  }
  AddRemainder(call, claimed, report);
  return report;
}

absl::Status Resume(Call& call, GroupTable& table, CommunicatorFactory& factory,
                    Releaser& releaser) {
  const RendezvousPtr rendezvous = call.Meet(table.active());
  const SharedList list = table.SharedAmongActive();
  Ballot ballot = table.WithLiveLayout(OpeningBallot(call));
  SharedList parents;
  SharedList released;
  Communicators suspended;
  for (const auto& one : list) {
    if (one->sleep() == Sleep::kSuspended) suspended.push_back(one->communicator());
    if (one->sleep() != Sleep::kReleased) continue;
    (one->spec().is_parent ? parents : released).push_back(one);
    if (one->spec().is_parent) ballot.Max("parents", 1);
    if (one->parent()) Splits::Announce(one->parent()->spec().id, one->spec().id, ballot);
  }
  for (const auto& parent : table.parents()) {
    if (std::ranges::count(list, parent) == 0) continue;
    ballot.Pledge("parents", parent->spec().id, parent->spec().members);
  }
  COHORT_ASSIGN_OR_RETURN(const Ballot all, call.Vote(rendezvous, std::move(ballot)));
  if (!all.Balanced("parents")) {
    return releaser.AbortAll(call, absl::AbortedError("a peer has aborted its warm lanes"));
  }
  if (all.MaxOf("parents")) COHORT_RETURN_IF_ERROR(factory.Make(call, rendezvous, {parents}));
  for (const auto& parent : parents) parent->set_sleep(Sleep::kAwake);
  // Without splits, all are still asleep after a failure here, and Resume can be tried again.
  COHORT_RETURN_IF_ERROR(factory.Make(
      call, rendezvous, {released, HasHostBackend(call), Splits(all, table.parents())}));
  std::erase_if(suspended, [](const auto& one) { return !one->live(); });  // Idle ones may yield.
  COHORT_RETURN_IF_ERROR(
      OnEach(call, releaser, rendezvous, suspended, "resuming", &Communicator::Resume));
  for (const auto& one : list) one->set_sleep(Sleep::kAwake);
  return absl::OkStatus();
}

}  // namespace cohort::internal
