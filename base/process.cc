#include "base/process.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "absl/base/no_destructor.h"
#include "base/mutex.h"

namespace cohort::internal {

constinit std::atomic<bool> process_exiting = false;
constinit int fork_depth = 0;  // Changes only in a new child, which has one thread.

namespace {

struct Hooks {
  Mutex mutex;
  std::map<const ExitHook*, std::pair<pid_t, std::function<void()>>> functions
      ABSL_GUARDED_BY(mutex);
  std::atomic<pid_t> process = 0;  // The last to add one.
};

[[maybe_unused]] const int fork_counter = pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });

Hooks& TheHooks() {
  static absl::NoDestructor<Hooks> instance;
  return *instance;
}

void RunHooks() {
  Hooks& hooks = TheHooks();
  // In a forked child, the mutex may belong to a thread that exists only in the parent.
  if (process_exiting.exchange(true) || hooks.process != getpid()) return;
  const MutexLock lock(hooks.mutex);
  for (const auto& [hook, entry] : hooks.functions) {
    if (entry.first == getpid()) entry.second();
  }
}

}  // namespace

ExitHook::ExitHook(std::function<void()> at_exit) {
  [[maybe_unused]] static const int registered = std::atexit(RunHooks);
  Hooks& hooks = TheHooks();
  const MutexLock lock(hooks.mutex);
  hooks.process = getpid();
  hooks.functions[this] = {getpid(), std::move(at_exit)};
}

ExitHook::~ExitHook() {
  Hooks& hooks = TheHooks();
  const MutexLock lock(hooks.mutex);
  hooks.functions.erase(this);
}

void RenewExitHook() { [[maybe_unused]] static const int registered = std::atexit(RunHooks); }

std::string MachineName() {
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return host + boot;
}

Processors Processors::Mine() {
  cpu_set_t set;
  // It fails on a machine with more than the set can hold.
  if (sched_getaffinity(0, sizeof set, &set) != 0) return {CPU_SETSIZE, ""};
  return {CPU_COUNT(&set), std::string(reinterpret_cast<const char*>(&set), sizeof set)};
}

}  // namespace cohort::internal
