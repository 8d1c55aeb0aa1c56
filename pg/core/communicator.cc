#include "pg/core/communicator.h"

#include <ctime>

#include "pg/core/errors.h"
#include "pg/core/hot_path.h"

namespace cohort::internal {
namespace {

// absl::Now's clock, without the way through another library.
int64_t UnixNanos() {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

Communicator::Communicator(CommunicatorSpec spec)
    : Resource(Stage::kCommunicator, spec.borrowed ? "" : "communicator", spec.name, spec.site),
      history_(std::make_shared<History>(spec.id, spec.name, spec.members)),
      connected_(spec.borrowed.has_value()),
      spec_(std::move(spec)) {}

absl::Status Communicator::Create(const std::vector<std::string>& ids) {
  const std::lock_guard lock(call_mutex_);
  // Nothing can free peers from MPI's creation, so this rank joins it whatever has happened.
  if (failed_ && spec_.backend != Backend::kHost) return failure();
  const int64_t began = UnixNanos();
  const absl::Status status = DoCreate(ids);
  making_nanos_ += UnixNanos() - began;
  return Reworded(absl::StrCat("making \"", name(), "\" of ranks ", spec_.members.ToString(), ": "),
                  status);
}

COHORT_HOT absl::Status Communicator::Run(const Operation& operation, int64_t deadline_nanos) {
  const std::lock_guard lock(call_mutex_);
  if (failed_) return failure();
  COHORT_RETURN_IF_ERROR(Ready());
  const int64_t began = UnixNanos();
  deadline_nanos_.store(deadline_nanos, std::memory_order_relaxed);
  call_began_.store(began, std::memory_order_relaxed);
  absl::Status status = DoRun(operation);
  call_began_.store(0, std::memory_order_relaxed);
  if (failed_) return failure();
  if (status.ok() && !connected_) {
    if (!used_.exchange(true)) making_nanos_ += UnixNanos() - began;
    connected_ = operation.kind != Operation::kBatch;
  }
  return status;
}

absl::StatusOr<intptr_t> Communicator::Expose() {
  const std::lock_guard lock(call_mutex_);
  if (failed_) return failure();
  COHORT_RETURN_IF_ERROR(Ready());
  exposed_ = true;
  return native();
}

absl::StatusOr<bool> Communicator::Drained() {
  if (failed_) return failure();
  const std::unique_lock lock(call_mutex_, std::try_to_lock);
  if (!lock) return false;
  return QueuedWorkDone();
}

void Communicator::Fail(const absl::Status& cause) {
  const std::lock_guard lock(failure_mutex_);
  if (failed_) return;
  failure_ = cause;
  history_->MarkFailed(cause);
  failed_ = true;
}

COHORT_COLD absl::Status Communicator::failure() const {
  const std::lock_guard lock(failure_mutex_);
  return failure_;
}

void Communicator::Describe(Report::Item& item) const {
  item.made_in = absl::Nanoseconds(making_nanos_.load());
  item.detail = absl::StrCat(BackendName(spec_.backend), ", ", RanksText(spec_.members));
  if (idle_) item.outcome = Report::kIdle;
}

absl::Status Communicator::Gone() const {
  return StaleError(absl::StrCat("the communicator of \"", name(),
                                 "\" is stale: it has been released; find the group again"));
}

std::optional<absl::Time> Communicator::call_began() const {
  const int64_t nanos = call_began_nanos();
  return nanos == 0 ? std::nullopt : std::optional(absl::FromUnixNanos(nanos));
}

absl::Duration Communicator::deadline() const {
  const int64_t nanos = deadline_nanos_.load(std::memory_order_relaxed);
  return nanos == 0 ? spec_.collective_deadline : absl::Nanoseconds(nanos);
}

absl::Status Communicator::CheckInTime() const {
  const absl::Time now = absl::Now();
  if (now - *call_began() > deadline()) return Overdue();
  if (absl::ToUnixNanos(now) < hurry_until_) return absl::OkStatus();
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
