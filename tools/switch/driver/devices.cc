// Makes the real GPU look like this process's GPU of the node.
//
// The CUDA runtime does not start unless it gets the true device count, UUID and PCI attributes. So
// those who use cuGetProcAddress, and NVIDIA's libraries, see one device, which differs only in its
// bus id and in having multicast. Those who call by name see eight, since a multicast object needs
// two. Each ordinal is the process's own GPU, whether it picks its device by rank or takes the
// first.
#include <strings.h>

#include <atomic>
#include <vector>

#include "tools/switch/driver/devices.h"
#include "tools/switch/driver/guard.h"
#include "tools/switch/driver/hook.h"
#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

// From this version on, NCCL tells by UUID whether two ranks share a GPU.
constexpr int kNcclComparesUuids = 23000;

// Shows that the CUDA runtime inside NCCL has started.
std::atomic<bool> nccl_has_bus_id = false;

int ChooseGpu() {
  const std::string limit = ", but the emulated node has 8 GPUs; start at most 8 ranks";
  // The innermost launcher comes first.
  for (const char* name :
       {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    const std::string rank = Variable(name);
    if (rank.empty()) continue;
    if (const std::optional<int> gpu = Number(rank, 0, kGpus - 1)) return *gpu;
    RefuseAndExit(std::string(name).append(" is ").append(rank).append(limit));
  }
  const int gpu = NodePool().ClaimFreeGpu();
  if (gpu == kGpus) RefuseAndExit("a ninth process wants a GPU" + limit);
  return gpu;
}

bool ComparesUuids(const void* caller) {
  return nccl_has_bus_id && NcclVersionAt(caller) >= kNcclComparesUuids;
}

CUresult MakeOwn(CUresult result, CUuuid* uuid, bool wanted) {
  if (result == CUDA_SUCCESS && wanted) uuid->bytes[15] ^= OwnGpu();
  return result;
}

CUmemLocation OnRealGpu(CUmemLocation location) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id > 0 && location.id < kGpus) {
    location.id = 0;
  }
  return location;
}

CUmemAllocationProp OnRealGpu(CUmemAllocationProp properties) {
  properties.location = OnRealGpu(properties.location);
  return properties;
}

}  // namespace

int OwnGpu() {
  static const int gpu = ChooseGpu();
  return gpu;
}

CUresult SetRealAccess(CUdeviceptr address, size_t size, std::span<const CUmemAccessDesc> access) {
  std::vector<CUmemAccessDesc> real;
  for (CUmemAccessDesc each : access) {
    each.location = OnRealGpu(each.location);
    std::erase_if(real, [&](const CUmemAccessDesc& other) {
      return other.location.type == each.location.type && other.location.id == each.location.id;
    });
    real.push_back(each);
  }
  return COHORT_REAL(cuMemSetAccess, address, size, real.data(), real.size());
}

COHORT_HOOK(cuDeviceGetAttribute, 0, int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUresult result = COHORT_REAL(cuDeviceGetAttribute, value, attribute, device);
  if (result == CUDA_SUCCESS && attribute == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) *value = 1;
  return result;
}

COHORT_HOOK(cuDeviceGetPCIBusId, 0, char* text, int size, CUdevice device) {
  const CUresult result = COHORT_REAL(cuDeviceGetPCIBusId, text, size, device);
  if (result != CUDA_SUCCESS) return result;
  if (NcclVersionAt(COHORT_CALLER) != 0) nccl_has_bus_id = true;
  Immortal<Guard>().CheckSteering();
  std::snprintf(text, size, "%s", BusId(OwnGpu()).c_str());
  return result;
}

COHORT_HOOK(cuDeviceGetByPCIBusId, 0, CUdevice* device, const char* text) {
  if (text != nullptr && strcasecmp(text, BusId(OwnGpu()).c_str()) == 0) {
    return COHORT_REAL(cuDeviceGet, device, 0);
  }
  return COHORT_REAL(cuDeviceGetByPCIBusId, device, text);
}

COHORT_HOOK(cuDeviceGetCount, kByNameOnly, int* count) {
  const CUresult result = COHORT_REAL(cuDeviceGetCount, count);
  if (result == CUDA_SUCCESS && !IsNvidiaLibrary(COHORT_CALLER)) *count = kGpus;
  return result;
}

// So that reports which name their device say where they came from.
COHORT_HOOK(cuDeviceGetName, kByNameOnly, char* name, int size, CUdevice device) {
  const CUresult result = COHORT_REAL(cuDeviceGetName, name, size, device);
  if (result != CUDA_SUCCESS || IsNvidiaLibrary(COHORT_CALLER)) return result;
  std::snprintf(name, size, "%s on an emulated NVSwitch", std::string(name).c_str());
  return result;
}

COHORT_HOOK(cuDeviceGet, kByNameOnly, CUdevice* device, int ordinal) {
  const bool own = ordinal > 0 && ordinal < kGpus && !IsNvidiaLibrary(COHORT_CALLER);
  return COHORT_REAL(cuDeviceGet, device, own ? 0 : ordinal);
}

COHORT_HOOK(cuDeviceGetUuid_v2, kByNameOnly, CUuuid* uuid, CUdevice device) {
  return MakeOwn(COHORT_REAL(cuDeviceGetUuid_v2, uuid, device), uuid,
                 !IsNvidiaLibrary(COHORT_CALLER));
}

// NCCL looks up the first of these if it was built for CUDA 13, and else the second.
COHORT_HOOK(cuDeviceGetUuid, 0, CUuuid* uuid, CUdevice device) {
  return MakeOwn(COHORT_REAL(cuDeviceGetUuid, uuid, device), uuid, ComparesUuids(COHORT_CALLER));
}

COHORT_HOOK(cuDeviceGetUuid_lookup, 11040, CUuuid* uuid, CUdevice device) {
  return MakeOwn(COHORT_REAL(cuDeviceGetUuid_v2, uuid, device), uuid, ComparesUuids(COHORT_CALLER));
}

COHORT_HOOK(cuMemCreate, kByNameOnly, CUmemGenericAllocationHandle* handle, size_t size,
            const CUmemAllocationProp* properties, unsigned long long flags) {
  if (properties == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const CUmemAllocationProp real = OnRealGpu(*properties);
  return COHORT_REAL(cuMemCreate, handle, size, &real, flags);
}

COHORT_HOOK(cuMemGetAllocationGranularity, kByNameOnly, size_t* unit,
            const CUmemAllocationProp* properties, CUmemAllocationGranularity_flags option) {
  if (properties == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const CUmemAllocationProp real = OnRealGpu(*properties);
  return COHORT_REAL(cuMemGetAllocationGranularity, unit, &real, option);
}

}  // namespace cohort::tools::nvswitch
