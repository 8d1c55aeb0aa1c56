#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "pg/types.h"

namespace cohort::internal {

// Holds back new work on sound groups: all work while a recovery is due, and work that may use the
// results of an aborted collective while its caller does not know of the abort. Thread-safe.
class Fence {
 public:
  // Who queued some work.
  struct Origin {
    std::thread::id thread;
    Stream stream;
  };

  explicit Fence(std::shared_ptr<const std::atomic<bool>> halted) : halted_(std::move(halted)) {}

  absl::Status Pass(Stream stream) { return up_ || *halted_ ? Refusal(stream) : absl::OkStatus(); }

  // The next work from that thread or on that stream is refused with `why`, which also lowers it.
  // `source` stands for what has failed.
  void Raise(const void* source, Origin origin, const absl::Status& why);
  // For when the caller has been told in another way.
  void Lower(const void* source);
  void LowerAll();

 private:
  struct Bar {
    const void* source;
    Origin origin;
    absl::Status why;
  };

  [[gnu::cold]] absl::Status Refusal(Stream stream);

  const std::shared_ptr<const std::atomic<bool>> halted_;
  std::atomic<bool> up_ = false;
  Mutex mutex_;
  std::vector<Bar> bars_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace cohort::internal
