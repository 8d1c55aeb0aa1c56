#include "gpu/nvml.h"

#include <algorithm>
#include <array>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "gpu/library.h"

namespace cohort::gpu {
namespace {

constexpr int kNvmlNoSuchFunction = 13;
constexpr unsigned char kFabricCompleted = 3;

// NVML's nvmlGpuFabricInfo_v2_t. The CUDA toolkit does not always come with its header.
struct FabricInfo {
  unsigned version = sizeof(FabricInfo) | 2U << 24;
  std::array<char, 16> cluster = {};
  int status = 0;
  unsigned clique = 0;
  unsigned char state = 0;
  unsigned health = 0;
};

// Zero is success.
struct Nvml {
  explicit Nvml(const Library& library) {
    library.Bind<kNvmlNoSuchFunction>("nvmlInit_v2", init);
    library.Bind<kNvmlNoSuchFunction>("nvmlShutdown", shutdown);
    library.Bind<kNvmlNoSuchFunction>("nvmlDeviceGetHandleByPciBusId_v2", find);
    library.Bind<kNvmlNoSuchFunction>("nvmlDeviceGetGpuFabricInfoV", fabric);
  }

  int (*init)() = nullptr;
  int (*shutdown)() = nullptr;
  int (*find)(const char* bus_id, void** gpu) = nullptr;
  int (*fabric)(void* gpu, FabricInfo* info) = nullptr;
};

}  // namespace

std::string FabricOf(const Device& device, const NcclEnvironment& environment) {
  if (environment.Number("NCCL_MNNVL_ENABLE") == 0 ||
      environment.Number("NCCL_CUMEM_ENABLE") == 0) {
    return "";
  }
  const Driver& driver = device.driver();
  int has_handles = 0;
  driver.cuDeviceGetAttribute(&has_handles, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
                              device.handle());
  std::array<char, 32> bus_id = {};
  if (has_handles == 0 ||
      driver.cuDeviceGetPCIBusId(bus_id.data(), bus_id.size(), device.handle()) != CUDA_SUCCESS) {
    return "";
  }
  const absl::StatusOr<Library> library = Library::Open("libnvidia-ml.so.1");
  if (!library.ok()) return "";
  const Nvml nvml(*library);
  if (nvml.init() != 0) return "";
  const absl::Cleanup shut_down = [&] { nvml.shutdown(); };
  void* gpu = nullptr;
  FabricInfo info;
  if (nvml.find(bus_id.data(), &gpu) != 0 || nvml.fabric(gpu, &info) != 0 ||
      info.state != kFabricCompleted || info.cluster == FabricInfo().cluster) {
    return "";
  }
  // Cliques that the user sets by number replace NVML's.
  const int64_t clique = environment.Number("NCCL_MNNVL_CLIQUE_ID").value_or(-1);
  return absl::StrCat(std::string_view(info.cluster.data(), info.cluster.size()),
                      clique >= 0 ? clique : info.clique);
}

}  // namespace cohort::gpu
