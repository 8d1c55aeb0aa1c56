#include "pg/core/process.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "absl/base/no_destructor.h"
#include "pg/core/hot_path.h"

namespace cohort::internal {
namespace {

// The process's exit is the one thing that registries have in common.
struct Hooks {
  std::mutex mutex;
  std::map<const ExitHook*, std::pair<pid_t, std::function<void()>>> functions;
  std::atomic<pid_t> process = 0;  // The last to add one.
};

constinit std::atomic<bool> process_exiting = false;

Hooks& hooks() {
  static absl::NoDestructor<Hooks> instance;
  return *instance;
}

void RunHooks() {
  // In a forked child, the mutex may belong to a thread that exists only in the parent.
  if (process_exiting.exchange(true) || hooks().process != getpid()) return;
  const std::lock_guard lock(hooks().mutex);
  for (const auto& [hook, entry] : hooks().functions) {
    if (entry.first == getpid()) entry.second();
  }
}

}  // namespace

ExitHook::ExitHook(std::function<void()> at_exit) {
  [[maybe_unused]] static const int registered = std::atexit(RunHooks);
  const std::lock_guard lock(hooks().mutex);
  hooks().process = getpid();
  hooks().functions[this] = {getpid(), std::move(at_exit)};
}

ExitHook::~ExitHook() {
  const std::lock_guard lock(hooks().mutex);
  hooks().functions.erase(this);
}

void RenewExitHook() { [[maybe_unused]] static const int registered = std::atexit(RunHooks); }

bool ProcessIsExiting() { return process_exiting; }

COHORT_COLD absl::Status TooLateForCuda() {
  return absl::FailedPreconditionError(
      "the process is exiting, and CUDA may have unloaded; make the call before main returns, or "
      "leave the groups to the system");
}

}  // namespace cohort::internal
