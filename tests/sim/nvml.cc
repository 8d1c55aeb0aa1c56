// The stand-in NVML: which NVLink fabric a GPU is in.
#include <cstring>

#include "tests/sim/driver.h"
#include "tests/sim/process.h"

namespace cohort::test::model {
namespace {

// The layout of nvmlGpuFabricInfo_v2_t.
struct FabricInfo {
  unsigned version;
  unsigned char cluster[16];
  int status;
  unsigned clique;
  unsigned char state;
  unsigned health;
};

constexpr int kWrongVersion = 25;
constexpr unsigned char kCompleted = 3;

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus_id*/, void** gpu) {
  *gpu = NewHandle<void*>();
  return 0;
}

// A node whose NVSwitch reaches no other has a fabric too, with a cluster of zeros.
int nvmlDeviceGetGpuFabricInfoV(void* /*gpu*/, FabricInfo* info) {
  if (info->version != (sizeof(FabricInfo) | 2U << 24)) return kWrongVersion;
  std::memset(info->cluster, Clique() != 0 ? 1 : 0, sizeof(info->cluster));
  info->clique = Clique();
  info->state = kCompleted;
  return 0;
}

}  // extern "C"
}  // namespace cohort::test::model
