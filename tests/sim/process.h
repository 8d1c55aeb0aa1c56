#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// What the three stand-ins share within one process: settings, faults and counts. It lives in
// libcuda.so.1, which the other two link.
namespace cohort::test::model {

// The one T of this process. Never destroyed, since threads may still run while it exits.
template <typename T>
T& Immortal() {
  static T* const instance = new T;
  return *instance;
}

// A whole number from the environment.
int64_t Setting(const char* name, int64_t fallback);

// Ends the process for a setting that makes no sense, with status 2.
[[noreturn]] void BadSetting(const std::string& what);
// Aborts the process for something that is undefined in the real libraries.
[[noreturn]] void Misuse(const std::string& cause);

// From now on a call is misuse once exit handlers have reached this one, and in a forked child.
void WatchForExit();

// A value for a handle, never given twice, so that a stale one is always recognized.
uintptr_t NewHandleValue();
template <typename Handle>
Handle NewHandle() {
  return reinterpret_cast<Handle>(NewHandleValue());
}

// One of the objects that sim::LiveObjects() lists.
class Counted {
 public:
  explicit Counted(const char* kind);
  ~Counted();
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;

 private:
  const char* const kind_;
};

// Marks this thread's driver calls as NCCL's own.
class InsideNccl {
 public:
  InsideNccl();
  ~InsideNccl();
  InsideNccl(const InsideNccl&) = delete;
  InsideNccl& operator=(const InsideNccl&) = delete;
};

// Starts every call: counts it, logs it and plays its faults. Gives the error to return, or 0.
int Enter(std::string_view symbol, std::string_view communicator = {});

}  // namespace cohort::test::model
