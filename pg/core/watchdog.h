#pragma once

#include <memory>

#include "pg/core/core.h"

namespace cohort::internal {

// A thread that looks for NCCL communicators whose work has failed or is overdue, and tells the
// user's handler or aborts. It holds no lock that a lifecycle call or a collective waits for.
class Watchdog {
 public:
  explicit Watchdog(const std::shared_ptr<Core>& core);

  absl::Status started() const;
  // Ends the thread and waits for it, by the registry's deadline. Can be repeated.
  void Stop();

 private:
  const absl::Duration patience_;
  const std::shared_ptr<Signal> stop_ = std::make_shared<Signal>();
  const Job job_;
};

}  // namespace cohort::internal
