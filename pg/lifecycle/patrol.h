#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/worker_pool.h"

namespace cohort::internal {

// A thread that makes the same round again and again.
class Patrol {
 public:
  // `round` must own all that it touches.
  static absl::StatusOr<std::unique_ptr<Patrol>> Start(std::string what, absl::Duration period,
                                                       std::function<void()> round);

  // Ends the thread, and waits for it until `until`. Can be repeated, and called in a round.
  void Stop(Instant until);

 private:
  Patrol(std::shared_ptr<Signal> stop, std::shared_ptr<Work> work)
      : stop_(std::move(stop)), work_(std::move(work)) {}

  const std::shared_ptr<Signal> stop_;
  const std::shared_ptr<Work> work_;
};

}  // namespace cohort::internal
