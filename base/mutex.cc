#include "base/mutex.h"

namespace cohort::internal {

CondVar::CondVar() {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&condition_, &attributes);
  pthread_condattr_destroy(&attributes);
}

bool CondVar::Wait(Mutex& mutex, Instant until) {
  if (until == Instant::Never()) {
    pthread_cond_wait(&condition_, mutex.mutex_.native_handle());
    return true;
  }
  if (Now() >= until) return false;
  const timespec limit = absl::ToTimespec(until - Instant());
  pthread_cond_timedwait(&condition_, mutex.mutex_.native_handle(), &limit);
  return true;
}

void Signal::Notify() {
  const MutexLock lock(mutex_);
  ++count_;
  changed_.NotifyAll();
}

uint64_t Signal::count() const {
  const MutexLock lock(mutex_);
  return count_;
}

bool Signal::WaitPast(uint64_t count, Instant until) const {
  const MutexLock lock(mutex_);
  while (count_ == count) {
    if (!changed_.Wait(mutex_, until)) return false;
  }
  return true;
}

}  // namespace cohort::internal
