// Locks that Clang's thread-safety analysis understands. They wrap std::mutex, because
// ThreadSanitizer cannot see inside a packaged absl::Mutex.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "base/clock.h"

namespace cohort::internal {

class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  friend class CondVar;

  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex.lock();
  }
  // Takes over after a try_lock that succeeded.
  MutexLock(Mutex& mutex, std::adopt_lock_t) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) : mutex_(mutex) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;

 private:
  Mutex& mutex_;
};

// Waits on the monotonic clock. std::condition_variable does so only with some builds of libstdc++.
class CondVar {
 public:
  CondVar();
  ~CondVar() { pthread_cond_destroy(&condition_); }
  CondVar(const CondVar&) = delete;
  CondVar& operator=(const CondVar&) = delete;

  // False once `until` has come. May wake for no reason, so call it in a loop.
  bool Wait(Mutex& mutex, Instant until = Instant::Never()) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void NotifyAll() { pthread_cond_broadcast(&condition_); }

 private:
  pthread_cond_t condition_;
};

// Wakes waiters. Read the count, check the condition, then wait past that count.
class Signal {
 public:
  void Notify();
  uint64_t count() const;
  // False if `until` came first.
  bool WaitPast(uint64_t count, Instant until = Instant::Never()) const;

 private:
  mutable Mutex mutex_;
  mutable CondVar changed_;
  uint64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace cohort::internal
