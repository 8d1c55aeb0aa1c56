#include "pg/backend/communicator.h"

#include "base/hot_path.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {

Communicator::Communicator(CommunicatorSpec spec, bool calls_mpi)
    : Resource({.stage = ReleasePolicy::kCommunicator, .may_call_mpi = calls_mpi},
               spec.borrowed ? "" : "communicator", spec.name, spec.site),
      history_(std::make_shared<History>(spec.id, spec.name, spec.members, spec.order)),
      connected_(spec.borrowed.has_value()),
      spec_(std::move(spec)) {}

absl::Status Communicator::Create(const std::vector<std::string>& ids) {
  const MutexLock lock(call_mutex_);
  // Peers cannot be freed from MPI's creation, so this rank joins it whatever has happened.
  if (failed_ && !policy().may_call_mpi) return failure();
  const int64_t began = Now().nanos();
  const absl::Status status = DoCreate(ids);
  making_nanos_ += Now().nanos() - began;
  return Annotate(absl::StrCat("making \"", name(), "\" of ranks ", spec_.members.ToString(), ": "),
                  status);
}

COHORT_HOT absl::Status Communicator::Run(const Operation& operation, int64_t deadline_nanos,
                                          Fence* fence) {
  const MutexLock lock(call_mutex_);
  if (failed_) return failure();
  COHORT_RETURN_IF_ERROR(Ready());
  // Under the lock, so that work is either refused or seen by Drained after the fence is raised.
  if (fence != nullptr) {
    COHORT_RETURN_IF_ERROR(fence->Pass(operation.stream));
    last_thread_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    last_stream_.store(operation.stream, std::memory_order_relaxed);
  }
  const int64_t began = Now().nanos();
  deadline_nanos_.store(deadline_nanos, std::memory_order_relaxed);
  call_began_.store(began, std::memory_order_relaxed);
  absl::Status status = DoRun(operation);
  call_began_.store(0, std::memory_order_relaxed);
  if (failed_) return failure();
  if (status.ok() && !connected_) {
    if (!used_.exchange(true)) making_nanos_ += Now().nanos() - began;
    connected_ = operation.kind != Operation::kBatch;
  }
  return status;
}

absl::StatusOr<intptr_t> Communicator::Expose() {
  const MutexLock lock(call_mutex_);
  if (failed_) return failure();
  COHORT_RETURN_IF_ERROR(Ready());
  exposed_ = true;
  return DoExpose();
}

absl::StatusOr<bool> Communicator::Drained() {
  if (failed_) return failure();
  if (!call_mutex_.try_lock()) return false;
  const MutexLock lock(call_mutex_, std::adopt_lock);
  return QueuedWorkDone();
}

void Communicator::Fail(const absl::Status& cause) {
  const MutexLock lock(failure_mutex_);
  if (failed_) return;
  failure_ = cause;
  history_->MarkFailed(cause);
  failed_ = true;
}

COHORT_COLD absl::Status Communicator::failure() const {
  const MutexLock lock(failure_mutex_);
  return failure_;
}

void Communicator::Describe(Report::Item& item) const {
  item.made_in = absl::Nanoseconds(making_nanos_.load());
  item.detail = absl::StrCat(BackendName(spec_.backend), ", ", RanksText(spec_.members));
  if (parent() != nullptr) absl::StrAppend(&item.detail, ", a child of \"", parent()->name(), "\"");
  if (idle_) item.outcome = Report::kIdle;
}

std::string Communicator::WhyStuck() const {
  if (Blocked()) return absl::StrCat("a CUDA graph that captured it still exists; ", kGraphAdvice);
  return absl::StrCat("its release did not end in time: a thread is stuck in a call on it, or ",
                      exposed_
                          ? absl::StrCat("a CUDA graph captured its raw handle; ", kGraphAdvice)
                          : "a peer or the GPU is frozen");
}

absl::Status Communicator::Gone() const {
  return StaleError(absl::StrCat("the communicator of \"", name(),
                                 "\" is stale: it has been released; find the group again"));
}

std::optional<Instant> Communicator::call_began() const {
  const int64_t nanos = call_began_nanos();
  return nanos == 0 ? std::nullopt : std::optional(Instant::FromNanos(nanos));
}

absl::Duration Communicator::deadline() const {
  const int64_t nanos = deadline_nanos_.load(std::memory_order_relaxed);
  return nanos == 0 ? spec_.collective_deadline : absl::Nanoseconds(nanos);
}

absl::Status Communicator::CheckInTime() const {
  const Instant now = Now();
  if (now - *call_began() > deadline()) return Overdue();
  if (now.nanos() < hurry_until_) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat(history_->DescribeLast(),
                   " was not done in the time that its teardown had; see that all members run it"));
}

absl::Status Communicator::Overdue() const {
  return absl::DeadlineExceededError(
      absl::StrCat("work up to ", history_->DescribeLast(), " was not done within ",
                   absl::FormatDuration(deadline()),
                   "; a member is lost, frozen or in another call. RollCall names lost ranks, and "
                   "cohort-doctor --explain reads the ranks' dumps"));
}

}  // namespace cohort::internal
