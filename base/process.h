// What concerns the whole process: its exit, its forks and its processors.
#pragma once

#include <atomic>
#include <functional>
#include <string>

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
// first makes a communicator. Call this after that, so that the hooks run before NCCL's handler.
void RenewExitHook();

// Here so that a collective reads them inline. Only process.cc writes them.
extern constinit std::atomic<bool> process_exiting;
extern constinit int fork_depth;

// Whether the hooks have run. From then on CUDA may be gone, and the system frees what is left.
inline bool ProcessIsExiting() { return process_exiting; }
// How many forks lie between this process and the one that loaded Cohort. Unlike getpid, it is no
// system call.
inline int ForkDepth() { return fork_depth; }

// Differs between machines, even those of one host name.
std::string MachineName();

// The processors on which this thread may run.
struct Processors {
  static Processors Mine();

  int count;
  std::string mask;
};

}  // namespace cohort::internal
