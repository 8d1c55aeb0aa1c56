#include "pg/core/watchdog.h"

#include <algorithm>

#include "pg/core/errors.h"
#include "pg/core/lifecycle.h"
#include "pg/core/nccl_communicator.h"

namespace cohort::internal {
namespace {

void Patrol(Core& core) {
  for (const auto& communicator : Only<Communicator>(core.ledger.Live())) {
    const absl::Status fault =
        Reworded(absl::StrCat("on rank ", core.info.rank, ", "), communicator->Check(absl::Now()));
    if (fault.ok() || !communicator->live()) continue;
    communicator->Fail(fault);
    if (core.options.on_fault == nullptr) {
      AbortUnasked(core, fault);
      return;
    }
    CatchingExceptions([&] {
      core.options.on_fault(fault);
      return absl::OkStatus();
    }).IgnoreError();
  }
}

absl::Status Watch(Core& core, const gpu::Device& device, const Signal& stop) {
  const gpu::ScopedContext current(device);
  // Asking about an event would otherwise invalidate a capture on any other thread.
  const gpu::ScopedRelaxedCapture relaxed(device);
  const absl::Duration period = std::clamp(*core.options.collective_deadline / 20,
                                           absl::Milliseconds(10), absl::Milliseconds(100));
  while (!stop.WaitPast(0, absl::Now() + period)) Patrol(core);
  return absl::OkStatus();
}

}  // namespace

Watchdog::Watchdog(const std::shared_ptr<Core>& core)
    : patience_(std::min(core->options.deadline, absl::Seconds(30))),
      job_(
          "watching",
          [core, device = core->gpu->device, stop = stop_] { return Watch(*core, *device, *stop); },
          std::make_shared<Signal>()) {}

absl::Status Watchdog::started() const { return job_.done() ? job_.status() : absl::OkStatus(); }

void Watchdog::Stop() {
  stop_->Notify();
  if (!job_.is_this_thread()) job_.Wait(absl::Now() + patience_);  // A handler may call exit.
}

}  // namespace cohort::internal
