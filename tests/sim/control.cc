#include "tests/sim/control.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "tests/sim/hooks.h"

namespace cohort::test::sim {
namespace {

constexpr char kDriver[] = "libcuda.so.1";
constexpr char kNccl[] = "libnccl.so.2";

void* Find(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  return handle ? dlsym(handle, name) : nullptr;
}

void* Require(const char* library, const char* name) {
  if (void* symbol = Find(library, name)) return symbol;
  std::fprintf(stderr, "%s is not the simulator's: run this test under ./run sim\n", library);
  std::abort();
}

}  // namespace

#define HOOK(library, name) reinterpret_cast<decltype(&name)>(Require(library, #name))

bool Loaded() { return Find(kDriver, "simSlotsInUse") != nullptr; }
int SlotsInUse() { return HOOK(kDriver, simSlotsInUse)(); }
int PeakSlots() { return HOOK(kDriver, simPeakSlots)(); }
void ResetPeak() { HOOK(kDriver, simResetPeak)(); }
void SetSlots(int slots) { HOOK(kDriver, simSetSlots)(slots); }
int64_t Calls(const std::string& function) { return HOOK(kDriver, simCalls)(function.c_str()); }
void StartLog() { HOOK(kDriver, simStartLog)(); }

std::vector<Call> StopLog() {
  std::vector<Call> log;
  auto add = [](void* calls, const char* function, const char* name, bool from_nccl) {
    static_cast<std::vector<Call>*>(calls)->push_back({function, name, from_nccl});
  };
  HOOK(kDriver, simStopLog)(add, &log);
  return log;
}

int LiveCommunicators() { return LiveObjects()["communicators"]; }

std::map<std::string, int64_t> LiveObjects() {
  std::map<std::string, int64_t> live;
  auto add = [](void* counts, const char* kind, int64_t count) {
    (*static_cast<std::map<std::string, int64_t>*>(counts))[kind] = count;
  };
  HOOK(kDriver, simLiveObjects)(add, &live);
  return live;
}

void SetFaults(const std::string& faults) { HOOK(kDriver, simSetFaults)(faults.c_str()); }
int64_t FaultsFired() { return HOOK(kDriver, simFaultsFired)(); }

std::vector<Strike> Strikes() {
  std::vector<Strike> strikes;
  auto add = [](void* all, const char* function, bool from_nccl, int hung_thread) {
    static_cast<std::vector<Strike>*>(all)->push_back({function, from_nccl, hung_thread});
  };
  HOOK(kDriver, simStrikes)(add, &strikes);
  return strikes;
}

Shield::Shield() { HOOK(kDriver, simShield)(+1); }
Shield::~Shield() { HOOK(kDriver, simShield)(-1); }
void StopCommunicators() { HOOK(kNccl, simStopCommunicators)(); }
void ReleaseHangs() { HOOK(kDriver, simReleaseHangs)(); }
void ForgetIds() { HOOK(kNccl, simForgetIds)(); }

bool InjectAsyncError(ncclComm_t communicator, ncclResult_t error) {
  return HOOK(kNccl, simInjectAsyncError)(communicator, nullptr, error);
}

bool InjectAsyncError(const std::string& comm_name, ncclResult_t error) {
  return HOOK(kNccl, simInjectAsyncError)(nullptr, comm_name.c_str(), error);
}

}  // namespace cohort::test::sim
