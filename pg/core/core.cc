#include "pg/core/core.h"

#include <algorithm>

#include "pg/core/nccl_communicator.h"

namespace cohort::internal {

bool Turn::Take(absl::Time until, bool abort) {
  std::unique_lock lock(mutex_);
  while (taken_ || (aborts_ > 0 && !abort)) {
    const absl::Duration left = until - absl::Now();
    if (left <= absl::ZeroDuration()) return false;
    changed_.wait_for(lock, absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
  }
  taken_ = true;
  return true;
}

void Turn::Give() {
  const std::lock_guard lock(mutex_);
  taken_ = false;
  changed_.notify_all();
}

void Turn::AnnounceAbort(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  if (aborts_++ == 0) cause_ = cause;
}

void Turn::WithdrawAbort() {
  const std::lock_guard lock(mutex_);
  if (--aborts_ == 0) cause_ = absl::OkStatus();
  changed_.notify_all();
}

absl::Status Turn::interruption() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

std::shared_ptr<Job> StartJob(Core& core, const std::shared_ptr<Gpu>& gpu, std::string what,
                              std::function<absl::Status()> work, Job::Where where) {
  auto on_device = [recorder = core.recorder, device = gpu ? gpu->device : nullptr, what,
                    work = std::move(work)] {
    Recorder::Span span(*recorder, what);
    std::optional<gpu::ScopedContext> current;
    std::optional<gpu::ScopedRelaxedCapture> relaxed;
    if (device != nullptr) {
      current.emplace(*device);
      relaxed.emplace(*device);
    }
    absl::Status status = work();
    span.SetOutcome(status);
    return status;
  };
  return std::make_shared<Job>(std::move(what), std::move(on_device), core.signal, where);
}

}  // namespace cohort::internal
