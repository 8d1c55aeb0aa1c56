// The calls that end things. Each only chooses what to claim; the Releaser does the rest.
#include "absl/base/no_destructor.h"
#include "pg/attachments/attachments.h"
#include "pg/registry/impl.h"

namespace cohort {

using internal::Call;
using internal::Resources;

Report Registry::Impl::Refused(const absl::Status& why) {
  Report report;
  report.error = why;
  return report;
}

std::shared_future<Report> Registry::Impl::RefusedAtOnce(const absl::Status& why) {
  std::promise<Report> refused;
  refused.set_value(Refused(why));
  return refused.get_future();
}

Resources Registry::Impl::EndedByDestroy() {
  const Resources roots = Joined(table_.GroupsEndedByDestroy(), internal::StagingPools(*ledger_));
  return table_.ClaimWithUnused(Joined(roots, table_.idle()));
}

Registry::Impl::Order Registry::Impl::RecycleAll(Call& call) {
  const Resources roots = Joined(table_.GroupsEndedByDestroy(), internal::StagingPools(*ledger_));
  return recycler_.Recycle(call, roots, /*among_all=*/true);
}

absl::StatusOr<Resources> Registry::Impl::Releasable(absl::Span<const Group> groups) const {
  Resources left;
  for (const Group& group : groups) {
    if (group.stale()) continue;
    if (!Owns(group.state_->owner)) return Foreign(group.name());
    if (group.state_->origin == GroupState::kLayout && group.state_->live()) {
      return absl::FailedPreconditionError(
          absl::StrCat("group \"", group.name(),
                       "\" is part of the layout; release that with Destroy or Reconfigure"));
    }
    left.push_back(group.state_);
  }
  return left;
}

Report Registry::Impl::EndAll(Call& call, const Order& order) {
  const internal::Instant abort_deadline = call.abort_deadline();
  Report report = releaser_.Run(call, order);
  releaser_.AddUnreported(call, report);
  if (fence_ != nullptr) fence_->LowerAll();  // The report tells of any fault.
  releaser_.JoinBackground(order.forced.ok() ? std::max(call.deadline().work(), abort_deadline)
                                             : abort_deadline);
  AddRemainder(call, order.claimed, report);
  return report;
}

Report Registry::Impl::EndSome(const char* name, absl::FunctionRef<Order(Call&)> claim) {
  return Perform({name}, [&](Call& call) {
    const Order order = claim(call);
    Report report = releaser_.Run(call, order);
    AddRemainder(call, order.claimed, report, /*only_stranded=*/true);
    return report;
  });
}

Report Registry::Impl::Release(const Resources& roots) {
  return EndSome("Release", [&](Call&) { return Order{.claimed = table_.Claim(roots)}; });
}

// `name` is that of the plain call, which peers may be in.
std::shared_future<Report> Registry::Impl::EndInBackground(const char* name,
                                                           absl::FunctionRef<Order(Call&)> claim) {
  return Perform({name}, [&](Call& call) {
    const absl::Status room = releaser_.AwaitBackground(call, options_.max_background - 1);
    Order order = claim(call);
    order.forced.Update(room);
    return releaser_.RunInBackground(call, order);
  });
}

Report Registry::Impl::Abort(std::string_view reason) {
  const absl::Status cause = absl::AbortedError(absl::StrCat("on rank ", info_.rank, ", ", reason));
  const auto call = gate_.Begin("Abort", NewDeadline(), Call::kAbort, cause);
  if (!call.ok()) return Refused(call.status());
  faults_.NoteDisturbance();
  return EndAll(**call, {.claimed = ledger_->ClaimAll(), .forced = cause});
}

// Joins all threads, so that none calls CUDA while it unloads.
void Registry::Impl::JoinAtExit() {
  const Deadline deadline = NewDeadline();
  faults_.StopWatchdog(deadline);
  faults_.Stop(deadline);
  const auto call =
      gate_.Begin("the exit", deadline, Call::kAbort,
                  absl::AbortedError(absl::StrCat("rank ", info_.rank, " is exiting")));
  if (!call.ok()) return;
  releaser_.JoinBackground((*call)->abort_deadline());
  gate_.MarkExited(**call);
}

void Registry::Impl::Close() {
  const Deadline deadline = NewDeadline();
  const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
  exit_hook_.reset();
  faults_.StopWatchdog(deadline);
  if (const auto call = unwinding ? absl::CancelledError() : gate_.Begin("Destroy", deadline);
      call.ok()) {
    // In two steps, since peers may call Destroy first. If the first is forced, it takes all.
    Order order = {.claimed = EndedByDestroy()};
    order.spared = Joined(AsResources(table_.groups()), table_.shared());
    if (releaser_.Run(**call, order).forced.ok()) EndAll(**call, {.claimed = ledger_->ClaimAll()});
  }
  const absl::Status cause = absl::AbortedError(absl::StrCat(
      "the registry of rank ", info_.rank, " was destroyed", unwinding ? " by an exception" : ""));
  const auto call = gate_.Begin("Abort", deadline, Call::kAbort, cause);
  if (!call.ok()) return faults_.Stop(deadline);
  const internal::Instant until = (*call)->abort_deadline();
  EndAll(**call, {.claimed = ledger_->ClaimAll(), .forced = cause});
  gate_.RunChores(**call);  // No later call will.
  faults_.Stop(deadline);
  mailbox_->Shut(deadline.abort());
  // Freeing device memory waits for the GPU, which may be stuck.
  if (auto gpu = backends_.Drop()) {
    (*call)
        ->executor()
        .pool.Start("closing the GPU", [gpu = std::move(gpu)] { return absl::OkStatus(); })
        ->Wait(std::max(until, internal::Now() + internal::timing::kWorkWindsUp));
  }
}

Registry::~Registry() {
  if (internal::ProcessIsExiting() || impl_->gate_.in_forked_child()) {
    // Kept reachable, so that leak checkers do not take it for lost.
    static absl::NoDestructor<std::vector<std::shared_ptr<Impl>>> abandoned;
    abandoned->push_back(std::move(impl_));
    return;
  }
  impl_->Close();
}

Report Registry::Destroy() {
  return impl_->Perform({"Destroy"}, [&](Call& call) {
    return impl_->EndAll(call, {.claimed = impl_->EndedByDestroy()});
  });
}

std::shared_future<Report> Registry::DestroyInBackground() {
  return impl_->EndInBackground(
      "Destroy", [&](Call&) { return Impl::Order{.claimed = impl_->EndedByDestroy()}; });
}

Report Registry::Release(absl::Span<const Group> groups) {
  const absl::StatusOr<Resources> left = impl_->Releasable(groups);
  return left.ok() ? impl_->Release(*left) : Impl::Refused(left.status());
}

std::shared_future<Report> Registry::ReleaseInBackground(absl::Span<const Group> groups) {
  const absl::StatusOr<Resources> left = impl_->Releasable(groups);
  if (!left.ok()) return Impl::RefusedAtOnce(left.status());
  return impl_->EndInBackground(
      "Release", [&](Call&) { return Impl::Order{.claimed = impl_->table_.Claim(*left)}; });
}

Report Registry::Recycle() {
  return impl_->Perform({"Recycle"}, [&](Call& call) {
    Impl::Order order = impl_->RecycleAll(call);
    order.lists_idle = false;  // They are among the remainder.
    return impl_->EndAll(call, order);
  });
}

std::shared_future<Report> Registry::RecycleInBackground() {
  return impl_->EndInBackground("Recycle", [&](Call& call) { return impl_->RecycleAll(call); });
}

Report Registry::Recycle(absl::Span<const Group> groups) {
  const absl::StatusOr<Resources> left = impl_->Releasable(groups);
  if (!left.ok()) return Impl::Refused(left.status());
  return impl_->EndSome("Recycle", [&](Call& call) {
    return impl_->recycler_.Recycle(call, *left, /*among_all=*/false);
  });
}

std::shared_future<Report> Registry::RecycleInBackground(absl::Span<const Group> groups) {
  const absl::StatusOr<Resources> left = impl_->Releasable(groups);
  if (!left.ok()) return Impl::RefusedAtOnce(left.status());
  return impl_->EndInBackground("Recycle", [&](Call& call) {
    return impl_->recycler_.Recycle(call, *left, /*among_all=*/false);
  });
}

Report Registry::Release(const Attachment& attachment) {
  if (attachment.stale()) return {};
  const Attachment::State& state = *attachment.state_;
  if (!impl_->Owns(state.owner)) return Impl::Refused(Impl::Foreign(state.parts[0]->name()));
  return impl_->Release(state.parts);
}

Report Registry::Abort(std::string_view reason) {
  const internal::Instant began = internal::Now();
  Report report = impl_->Abort(reason);
  impl_->faults_.TellOfCall("Abort", "", Impl::CauseOf(report), began);
  return report;
}

Report Registry::AbortGroups(absl::Span<const Group> groups, std::string_view reason) {
  const absl::Status cause =
      absl::AbortedError(absl::StrCat("on rank ", info().rank, ", ", reason));
  Resources roots;
  for (const Group& group : groups) {
    if (group.stale()) continue;
    if (!impl_->Owns(group.state_->owner)) return Impl::Refused(Impl::Foreign(group.name()));
    roots.push_back(group.state_->shared);
  }
  // First, since the call that has the turn may be waiting for their work.
  for (const auto& shared : Only<internal::SharedCommunicator>(roots)) {
    if (const auto communicator = shared->communicator()) {
      communicator->FirstToTell();
      communicator->Fail(cause);
    }
  }
  const std::string name = groups.empty() ? "" : groups[0].name();
  return impl_->Perform({.name = "AbortGroups", .group = name, .kind = Call::kContain},
                        [&](Call& call) {
                          Report report = impl_->faults_.Contain(call, roots, cause);
                          impl_->releaser_.AddUnreported(call, report);
                          return report;
                        });
}

}  // namespace cohort
