#include "base/turn.h"

namespace cohort::internal {

bool Turn::Take(Instant until, bool abort) {
  const MutexLock lock(mutex_);
  while (taken_ || (aborts_ > 0 && !abort)) {
    if (!changed_.Wait(mutex_, until)) return false;
  }
  taken_ = true;
  return true;
}

void Turn::Give() {
  const MutexLock lock(mutex_);
  taken_ = false;
  changed_.NotifyAll();
}

void Turn::AnnounceAbort(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  if (aborts_++ == 0) cause_ = cause;
}

void Turn::WithdrawAbort() {
  const MutexLock lock(mutex_);
  if (--aborts_ == 0) cause_ = absl::OkStatus();
  changed_.NotifyAll();
}

absl::Status Turn::interruption() const {
  const MutexLock lock(mutex_);
  return cause_;
}

}  // namespace cohort::internal
