#pragma once

#include "absl/status/status.h"
#include "base/mutex.h"

namespace cohort::internal {

// Lets one call run at a time. Unlike a mutex, the wait for it has a deadline, and an abort can ask
// its holder to wind up, and then goes first. Thread-safe.
class Turn {
 public:
  // False if `until` came first.
  bool Take(Instant until, bool abort = false);
  void Give();

  // From Announce to Withdraw, `interruption` gives the cause.
  void AnnounceAbort(const absl::Status& cause);
  void WithdrawAbort();
  absl::Status interruption() const;

 private:
  mutable Mutex mutex_;
  CondVar changed_;
  bool taken_ ABSL_GUARDED_BY(mutex_) = false;
  int aborts_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status cause_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
