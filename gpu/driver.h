#pragma once

#include <cuda.h>

#include <optional>
#include <string>

#include "base/status.h"

// Every CUDA driver function that Cohort, its tools and its tests call.
// clang-format off
#define COHORT_DRIVER_FUNCTIONS(X)                                                                 \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName)                                                \
  X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetUuid) X(cuDeviceGetAttribute) \
  X(cuDeviceGetPCIBusId) X(cuMemGetAddressRange) X(cuPointerGetAttribute)                          \
  X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxGetState)           \
  X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxSynchronize) X(cuCtxGetStreamPriorityRange)         \
  X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize)         \
  X(cuStreamWaitEvent) X(cuLaunchHostFunc)                                                         \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) X(cuEventSynchronize)        \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuStreamIsCapturing)                             \
  X(cuThreadExchangeStreamCaptureMode)                                                             \
  X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphExecDestroy) X(cuGraphDestroy)          \
  X(cuUserObjectCreate) X(cuUserObjectRelease) X(cuGraphRetainUserObject)                          \
  X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost)                    \
  X(cuMemcpyAsync) X(cuMemsetD8Async)                                                              \
  X(cuMemGetAllocationGranularity) X(cuMemCreate) X(cuMemRelease) X(cuMemRetainAllocationHandle)   \
  X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)           \
  X(cuMemExportToShareableHandle) X(cuMemImportFromShareableHandle)                                \
  X(cuMulticastGetGranularity) X(cuMulticastCreate) X(cuMulticastAddDevice)                        \
  X(cuMulticastBindMem) X(cuMulticastBindAddr) X(cuMulticastUnbind)
// clang-format on

// Calls a driver function and gives its result as a status that names it.
#define COHORT_CU(driver, function, ...) (driver).Check((driver).function(__VA_ARGS__), #function)

namespace cohort::gpu {

// The CUDA driver, loaded at run time. Immutable, so safe on any thread. A function that the
// installed driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
struct Driver {
  // Loads and initializes the driver, once. Unavailable on a machine with no driver or no GPU.
  static absl::StatusOr<const Driver*> Load();

  absl::Status Check(CUresult result, const char* function) const {
    return result == CUDA_SUCCESS ? absl::OkStatus() : Error(result, function);
  }
  [[gnu::cold]] absl::Status Error(CUresult result, const char* function) const;

  std::string path;
  int version = 0;  // 13000 for CUDA 13.0.

#define COHORT_MEMBER(name) decltype(&::name) name = nullptr;
  COHORT_DRIVER_FUNCTIONS(COHORT_MEMBER)
#undef COHORT_MEMBER
  // CUDA 13's header maps this call to a version that drivers before 12.3 lack.
  CUresult (*cuStreamGetCaptureInfo_v2)(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*,
                                        const CUgraphNode** dependencies, size_t* count) = nullptr;
};

// The driver's own code behind a status from COHORT_CU.
std::optional<CUresult> DriverCode(const absl::Status& status);

}  // namespace cohort::gpu
