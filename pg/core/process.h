#pragma once

#include <functional>

#include "absl/status/status.h"

namespace cohort::internal {

// Runs a function when the process begins to exit, before CUDA unloads, unless it is gone by then.
// A forked child does not run its parent's.
class ExitHook {
 public:
  explicit ExitHook(std::function<void()> at_exit);
  ~ExitHook();
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
};

// Exit handlers run newest first, and NCCL registers the one that unloads its CUDA runtime when it
// first makes a communicator. Call this after that, to come before it.
void RenewExitHook();

// Whether the hooks have run. From then on CUDA may be gone, and the system frees what is left.
bool ProcessIsExiting();
// For a call that would need it then.
absl::Status TooLateForCuda();

}  // namespace cohort::internal
