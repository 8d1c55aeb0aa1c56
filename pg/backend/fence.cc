#include "pg/backend/fence.h"

#include "base/status.h"
#include "pg/coordination/roster.h"

namespace cohort::internal {

void Fence::Raise(const void* source, Origin origin, const absl::Status& why) {
  const MutexLock lock(mutex_);
  bars_.push_back({source, origin, why});
  up_ = true;
}

void Fence::Lower(const void* source) {
  const MutexLock lock(mutex_);
  std::erase_if(bars_, [&](const Bar& bar) { return bar.source == source; });
  up_ = !bars_.empty();
}

void Fence::LowerAll() {
  const MutexLock lock(mutex_);
  bars_.clear();
  up_ = false;
}

absl::Status Fence::Refusal(Stream stream) {
  absl::Status why;
  const MutexLock lock(mutex_);
  std::erase_if(bars_, [&](const Bar& bar) {
    const bool hit = bar.origin.thread == std::this_thread::get_id() || bar.origin.stream == stream;
    if (hit) why.Update(bar.why);
    return hit;
  });
  up_ = !bars_.empty();
  if (why.ok()) return *halted_ ? Roster::Halted() : why;
  return Annotate(
      "nothing was queued, since earlier work on another group has failed and its results are "
      "wrong. This group is sound. The cause: ",
      why);
}

}  // namespace cohort::internal
