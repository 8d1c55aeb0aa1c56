// A libnvidia-ml.so.1 that shows NCCL the node's eight GPUs, and all other callers the real one.
//
// NCCL gets the real handle for its own GPU, so whatever else it asks goes to the real library. Of
// the other seven it asks only what is answered here.
#include <array>
#include <cstring>

#include "tools/switch/process.h"

namespace cohort::tools::nvswitch {
namespace {

using Device = const void*;
constexpr int kSuccess = 0;
constexpr int kInvalidArgument = 2;
constexpr int kNotFound = 6;
constexpr int kFunctionNotFound = 13;

constexpr std::array<char, kGpus> kPeers = {};  // Their addresses are the handles.

template <typename... Arguments>
int Forward(const char* symbol, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(FindLoaded(kRealNvml, symbol));
  return function != nullptr ? function(arguments...) : kFunctionNotFound;
}

bool IsPeer(Device device) { return device >= kPeers.begin() && device < kPeers.end(); }

int RealHandle(Device* device) {
  return Forward("nvmlDeviceGetHandleByUUID", NodePool().settings().uuid.data(), device);
}

int HandleForNccl(unsigned gpu, Device* device) {
  if (gpu >= kGpus) return kInvalidArgument;
  void* const own_gpu = FindLoaded("libcuda.so.1", "cohortSwitchGpu");
  if (own_gpu == nullptr) {
    RefuseAndExit("NCCL runs on a libcuda.so.1 that was not loaded through LD_LIBRARY_PATH");
  }
  if (gpu == static_cast<unsigned>(reinterpret_cast<decltype(&cohortSwitchGpu)>(own_gpu)())) {
    return RealHandle(device);
  }
  *device = &kPeers[gpu];
  return kSuccess;
}

int Count(const char* symbol, const void* caller, unsigned* count) {
  const int result = Forward(symbol, count);
  if (result == kSuccess && NcclVersionAt(caller) != 0) *count = kGpus;
  return result;
}

int ByIndex(const char* symbol, const void* caller, unsigned index, Device* device) {
  return NcclVersionAt(caller) != 0 ? HandleForNccl(index, device) : Forward(symbol, index, device);
}

int ByBusId(const char* symbol, const void* caller, const char* text, Device* device) {
  const char* const colon = text != nullptr ? std::strchr(text, ':') : nullptr;
  const unsigned gpu = colon != nullptr ? std::strtoul(colon + 1, nullptr, 16) - kFirstBus : kGpus;
  if (gpu >= kGpus) return Forward(symbol, text, device);
  return NcclVersionAt(caller) != 0 ? HandleForNccl(gpu, device) : RealHandle(device);
}

}  // namespace

extern "C" {

int nvmlDeviceGetCount(unsigned* count) {
  return Count(__func__, __builtin_return_address(0), count);
}
int nvmlDeviceGetCount_v2(unsigned* count) {
  return Count(__func__, __builtin_return_address(0), count);
}

int nvmlDeviceGetHandleByIndex(unsigned index, Device* device) {
  return ByIndex(__func__, __builtin_return_address(0), index, device);
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  return ByIndex(__func__, __builtin_return_address(0), index, device);
}

int nvmlDeviceGetHandleByPciBusId(const char* text, Device* device) {
  return ByBusId(__func__, __builtin_return_address(0), text, device);
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* text, Device* device) {
  return ByBusId(__func__, __builtin_return_address(0), text, device);
}

// The UUIDs of the node's GPUs differ from the real one in the last byte.
int nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
  const int result = Forward(__func__, uuid, device);
  if (result != kNotFound) return result;
  const char* const real = NodePool().settings().uuid.data();
  return std::strncmp(uuid, real, std::strlen(real) - 2) == 0 ? RealHandle(device) : result;
}

int nvmlDeviceGetCudaComputeCapability(Device device, int* major, int* minor) {
  const int result = IsPeer(device) ? RealHandle(&device) : kSuccess;
  return result == kSuccess ? Forward(__func__, device, major, minor) : result;
}

int nvmlDeviceGetP2PStatus(Device one, Device other, int capability, int* status) {
  if (NcclVersionAt(__builtin_return_address(0)) == 0) {
    return Forward(__func__, one, other, capability, status);
  }
  *status = 0;  // NVML_P2P_STATUS_OK.
  return kSuccess;
}

}  // extern "C"
}  // namespace cohort::tools::nvswitch
