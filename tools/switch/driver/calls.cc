// What happens around every emulated call, and the controls of tools/switch/control.h.
#include "tools/switch/driver/calls.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "tools/switch/driver/devices.h"
#include "tools/switch/faults.h"
#include "tools/switch/process.h"

namespace cohort::tools::nvswitch {
namespace {

std::atomic<CohortSwitchListener> listener = nullptr;

class Faults {
 public:
  Faults() { Set(NodePool().settings().faults.data()); }

  void Set(const char* text) {
    std::string problem;
    std::optional<std::vector<Fault>> parsed = ParseFaults(text, problem);
    if (!parsed) RefuseAndExit("bad fault: " + problem);
    const std::lock_guard lock(mutex_);
    faults_ = *std::move(parsed);
  }

  // The first that strikes this call. All of them count it.
  std::optional<Fault> Striking(const EmulatedCall& call) {
    const std::lock_guard lock(mutex_);
    std::optional<Fault> first;
    for (Fault& fault : faults_) {
      if (fault.Strikes(call.name, OwnGpu(), call.by_nccl) && !first) first = fault;
    }
    return first;
  }

 private:
  std::mutex mutex_;
  std::vector<Fault> faults_;
};

CUresult Suffer(const Fault& fault) {
  if (fault.action == Fault::kError) return static_cast<CUresult>(fault.value);
  if (fault.action == Fault::kExit) _exit(fault.value);
  while (fault.action == Fault::kHang) pause();
  std::this_thread::sleep_for(std::chrono::milliseconds(fault.value));
  return CUDA_SUCCESS;
}

// Opens the file each time, so that a log adds nothing to the process's descriptors.
void Log(const EmulatedCall& call, CUresult result) {
  const int file = open((NodeFolder() + kLogFile).c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  const CohortSwitchPool pool = NodePool().Read();
  dprintf(file, "gpu=%d by=%s call=%s result=%d slots=%d objects=%d\n", OwnGpu(),
          call.by_nccl ? "nccl" : "program", call.name, result, pool.slots_in_use, pool.objects);
  close(file);
}

}  // namespace

CUresult Emulate(const EmulatedCall& call, const std::function<CUresult()>& body) {
  const std::optional<Fault> fault = Immortal<Faults>().Striking(call);
  CUresult result = fault ? Suffer(*fault) : CUDA_SUCCESS;
  if (result == CUDA_SUCCESS) result = body();
  Log(call, result);
  if (const CohortSwitchListener tell = listener) {
    tell(call.name, call.cupti_id, call.parameters, result);
  }
  return result;
}

extern "C" {

void cohortSwitchReadPool(CohortSwitchPool* pool) { *pool = NodePool().Read(); }
void cohortSwitchSetSlots(int slots) { NodePool().SetSlots(slots); }
void cohortSwitchResetPeak() { NodePool().ResetPeak(); }
void cohortSwitchSetFaults(const char* faults) { Immortal<Faults>().Set(faults); }
int cohortSwitchGpu() { return OwnGpu(); }
void cohortSwitchListen(CohortSwitchListener tell) { listener = tell; }

}  // extern "C"
}  // namespace cohort::tools::nvswitch
