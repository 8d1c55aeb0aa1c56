#include "tests/sim/process.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/sim/hooks.h"

namespace cohort::test::model {
namespace {

constexpr size_t kLogLength = 65536;
constexpr int kExitStatus = 70;  // None of the tools' own.

struct Fault {
  enum Action { kNone, kError, kHang, kExit, kDelay };

  std::string call;
  int64_t nth = 0;  // 0 is every call.
  Action action = kNone;
  int value = 0;
  int64_t seen = 0;
};

struct LoggedCall {
  const char* function;
  std::string communicator;
  bool from_nccl;
};

struct Strike {
  const char* function;
  bool from_nccl;
  pid_t hung_thread;
};

thread_local int nccl_depth = 0;
thread_local int shields = 0;
std::atomic<const char*> unusable = nullptr;  // Why no call may be made any more.

int Rank() {
  return Setting("OMPI_COMM_WORLD_RANK",
                 Setting("RANK", Setting("PMI_RANK", Setting("SLURM_PROCID", 0))));
}

int64_t Number(std::string_view text, std::string_view where) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end()) {
    BadSetting(std::string(where) + " needs a whole number, not \"" + std::string(text) + "\"");
  }
  return value;
}

// Removes and gives what precedes the first separator.
std::string_view Cut(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

void ParseAction(std::string_view text, Fault& fault) {
  const std::string_view name = Cut(text, ':');
  if (name == "hang") {
    fault.action = Fault::kHang;
  } else if (name == "exit") {
    fault.action = Fault::kExit;
    fault.value = text.empty() ? kExitStatus : Number(text, "SIM_FAULT's exit");
  } else if (name == "error" || name == "delay") {
    fault.action = name == "error" ? Fault::kError : Fault::kDelay;
    fault.value = Number(text, "SIM_FAULT's " + std::string(name));
  }
}

// The faults that apply to this rank.
std::vector<Fault> ParseFaults(std::string_view text) {
  std::vector<Fault> faults;
  while (!text.empty()) {
    std::string_view fields = Cut(text, ';');
    if (fields.empty()) continue;
    Fault fault;
    bool applies = true;
    while (!fields.empty()) {
      std::string_view value = Cut(fields, ',');
      const std::string_view key = Cut(value, '=');
      if (key == "call") {
        fault.call = value;
      } else if (key == "nth") {
        fault.nth = Number(value, "SIM_FAULT's nth");
      } else if (key == "action") {
        ParseAction(value, fault);
      } else if (key == "ranks") {
        applies = false;
        while (!value.empty()) applies |= Number(Cut(value, '+'), "SIM_FAULT's ranks") == Rank();
      } else {
        BadSetting("SIM_FAULT has no field \"" + std::string(key) + "\"");
      }
    }
    if (fault.call.empty() || fault.action == Fault::kNone) {
      BadSetting("SIM_FAULT needs call=NAME and action=error:CODE, hang, exit or delay:MS");
    }
    if (applies) faults.push_back(fault);
  }
  return faults;
}

struct Process {
  Process() {
    if (const char* text = std::getenv("SIM_FAULT")) faults = ParseFaults(text);
  }

  std::mutex mutex;
  std::map<std::string, int64_t, std::less<>> calls;
  std::map<std::string_view, int64_t> live;
  bool logging = false;
  std::deque<LoggedCall> log;
  std::vector<Fault> faults;
  std::vector<Strike> strikes;
  int64_t releases = 0;
  std::condition_variable released;
};

Process& process() { return Immortal<Process>(); }

// "cuMemAlloc" for "cuMemAlloc_v2".
std::string_view SourceName(std::string_view symbol) { return symbol.substr(0, symbol.find("_v")); }

}  // namespace

int64_t Setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text == nullptr || *text == '\0' ? fallback : Number(text, name);
}

void BadSetting(const std::string& what) {
  std::fprintf(stderr, "simulator: %s\n", what.c_str());
  _exit(2);
}

void Misuse(const std::string& cause) {
  std::fprintf(stderr, "simulator: misuse on rank %d: %s\n", Rank(), cause.c_str());
  std::abort();
}

void WatchForExit() {
  std::atexit([] { unusable = " after CUDA was unloaded at exit"; });
  pthread_atfork(nullptr, nullptr, [] { unusable = " in a forked child"; });
}

uintptr_t NewHandleValue() {
  static std::atomic<uintptr_t> next = 0x51'0000'0000;
  return next += 64;
}

Counted::Counted(const char* kind) : kind_(kind) {
  const std::lock_guard lock(process().mutex);
  ++process().live[kind_];
}

Counted::~Counted() {
  const std::lock_guard lock(process().mutex);
  --process().live[kind_];
}

InsideNccl::InsideNccl() { ++nccl_depth; }
InsideNccl::~InsideNccl() { --nccl_depth; }

int Enter(std::string_view symbol, std::string_view communicator) {
  const std::string_view name = SourceName(symbol);
  const bool from_nccl = nccl_depth > 0;
  if (const char* why = unusable; why && !from_nccl) Misuse(std::string(name) + why);

  Process& state = process();
  std::unique_lock lock(state.mutex);
  auto count = state.calls.find(name);
  if (count == state.calls.end()) count = state.calls.emplace(name, 0).first;
  ++count->second;
  if (shields > 0) return 0;
  if (state.logging) {
    if (state.log.size() == kLogLength) state.log.pop_front();
    state.log.push_back({count->first.c_str(), std::string(communicator), from_nccl});
  }

  Fault::Action action = Fault::kNone;
  int value = 0;
  for (Fault& fault : state.faults) {
    if (fault.call != name && fault.call != "*") continue;
    if ((++fault.seen == fault.nth || fault.nth == 0) && action == Fault::kNone) {
      action = fault.action;
      value = fault.value;
      state.strikes.push_back(
          {count->first.c_str(), from_nccl, action == Fault::kHang ? gettid() : 0});
    }
  }
  if (action == Fault::kExit) _exit(value);
  if (action == Fault::kHang) {
    state.released.wait(lock, [&, before = state.releases] { return state.releases != before; });
  }
  lock.unlock();
  if (action == Fault::kDelay) std::this_thread::sleep_for(std::chrono::milliseconds(value));
  return action == Fault::kError ? value : 0;
}

extern "C" {

int64_t simCalls(const char* function) {
  const std::lock_guard lock(process().mutex);
  const auto count = process().calls.find(function);
  return count == process().calls.end() ? 0 : count->second;
}

void simStartLog() {
  const std::lock_guard lock(process().mutex);
  process().log.clear();
  process().logging = true;
}

void simStopLog(void (*each)(void*, const char*, const char*, bool), void* context) {
  const std::lock_guard lock(process().mutex);
  for (const LoggedCall& call : process().log) {
    each(context, call.function, call.communicator.c_str(), call.from_nccl);
  }
  process().log = {};
  process().logging = false;
}

void simLiveObjects(void (*each)(void*, const char*, int64_t), void* context) {
  const std::lock_guard lock(process().mutex);
  for (const auto& [kind, count] : process().live) {
    if (count != 0) each(context, std::string(kind).c_str(), count);
  }
}

void simSetFaults(const char* faults) {
  const std::lock_guard lock(process().mutex);
  process().faults = ParseFaults(faults);
  process().strikes.clear();
}

int64_t simFaultsFired() {
  const std::lock_guard lock(process().mutex);
  return std::ssize(process().strikes);
}

void simStrikes(void (*each)(void*, const char*, bool, int), void* context) {
  const std::lock_guard lock(process().mutex);
  for (const Strike& strike : process().strikes) {
    each(context, strike.function, strike.from_nccl, strike.hung_thread);
  }
}

void simShield(int change) { shields += change; }

void simReleaseHangs() {
  const std::lock_guard lock(process().mutex);
  ++process().releases;
  for (Strike& strike : process().strikes) strike.hung_thread = 0;
  process().released.notify_all();
}

}  // extern "C"
}  // namespace cohort::test::model
