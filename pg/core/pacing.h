// How many communicators a rank makes at once. NCCL spins while it waits for peers, so creations
// beyond the rank's share of the cores only take time from those that could go on.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "pg/core/session.h"

namespace cohort::internal {

// The processors on which this thread may run.
struct Processors {
  static Processors Mine();

  // For each of that many ranks that have them in common.
  int WidthFor(int ranks) const;

  int count;
  std::string mask;
};

struct Task {
  std::string what;
  std::function<absl::Status()> work;
};

// Starts the tasks in order, `width` at a time, and waits like Session::Await. The width is only a
// pace: when none ends for a while the rest start at once, so peers need share neither it nor the
// order. Every task is started whatever happens, since peers wait in theirs.
absl::Status RunPaced(Session& session, std::vector<Task> tasks, size_t width);

}  // namespace cohort::internal
