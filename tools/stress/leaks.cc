#include "tools/stress/leaks.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "gpu/nccl.h"
#include "nvls/capability.h"
#include "tools/common/cli.h"
#include "tools/stress/settings.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kHeapBytes = 1 << 20;
constexpr size_t kGpuBytes = 4 << 20;
constexpr size_t kNvlsBytes = 8 << 20;

absl::Status LeakNcclCommunicator() {
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  ncclUniqueId id;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclGetUniqueId, &id));
  gpu::NcclConfig config;
  ncclComm_t communicator = nullptr;
  return COHORT_NCCL(*nccl, ncclCommInitRankConfig, &communicator, 1, id, 0, config.get());
}

// A multicast object needs two GPUs, but no context on the second, so one process can bind it.
absl::Status LeakMulticast(const gpu::Device& device) {
  const gpu::Driver& driver = device.driver();
  int count = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuDeviceGetCount, &count));
  CUmulticastObjectProp properties = {.numDevices = 2,
                                      .size = kGpuBytes,
                                      .handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .flags = 0};
  CUmemGenericAllocationHandle object = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMulticastCreate, &object, &properties));
  if (count < 2) return absl::OkStatus();

  CUdevice second = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuDeviceGet, &second, (device.ordinal() + 1) % count));
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMulticastAddDevice, object, device.handle()));
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMulticastAddDevice, object, second));
  CUmemAllocationProp memory_properties = {};
  memory_properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  memory_properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  memory_properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  memory_properties.location.id = device.handle();
  CUmemGenericAllocationHandle memory = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMemCreate, &memory, kGpuBytes, &memory_properties, 0));
  const absl::Status bound =
      COHORT_CU(driver, cuMulticastBindMem, object, 0, memory, 0, kGpuBytes, 0);
  return nvls::BindError(nvls::Diagnose(device, bound), bound);
}

// Frees all that it makes. NCCL itself loses a slot when the first NVLS all-reduce in a registered
// buffer is in place. The all-reduce is only prepared, so no kernel runs.
absl::Status LeakRegistration(Lockstep& lockstep) {
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  ncclUniqueId id = {};
  if (lockstep.rank() == 0) COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclGetUniqueId, &id));
  COHORT_ASSIGN_OR_RETURN(const std::string first,
                          lockstep.FromFirstRank(std::string(id.internal, sizeof id)));
  first.copy(id.internal, sizeof id);
  gpu::NcclConfig config;
  ncclComm_t comm = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclCommInitRankConfig, &comm, lockstep.size(), id,
                                     lockstep.rank(), config.get()));
  void* buffer = nullptr;
  void* handle = nullptr;
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclMemAlloc, &buffer, kNvlsBytes));
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclCommRegister, comm, buffer, kNvlsBytes, &handle));
  COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl, ncclGroupStart));
  absl::Status status =
      COHORT_NCCL(*nccl, ncclAllReduce, buffer, buffer, kNvlsBytes / sizeof(float), ncclFloat32,
                  ncclSum, comm, nullptr);
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  status.Update(COHORT_NCCL(*nccl, ncclGroupSimulateEnd, &info));
  status.Update(COHORT_NCCL(*nccl, ncclCommDeregister, comm, handle));
  status.Update(COHORT_NCCL(*nccl, ncclCommDestroy, comm));
  status.Update(COHORT_NCCL(*nccl, ncclMemFree, buffer));
  return status;
}

absl::Status CheckRegistrationLeaks(int ranks) {
  COHORT_ASSIGN_OR_RETURN(const gpu::Nccl* nccl, gpu::Nccl::Load());
  if (!gpu::nccl::kBindsBufferTwice.In(nccl->version)) {
    return absl::InvalidArgumentError(
        "--leak=registration shows a fault that this NCCL does not have; leak another kind");
  }
  if (ranks >= kFewestMembersForNvls || std::getenv("NCCL_ALGO") != nullptr)
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--leak=registration needs an all-reduce on NVLS; start ", kFewestMembersForNvls,
                   " or more ranks, or set NCCL_ALGO=NVLS"));
}

absl::Status LeakThread() {
  pthread_t thread = {};
  const auto sleep = [](void*) -> void* {
    while (true) pause();
  };
  return absl::ErrnoToStatus(pthread_create(&thread, nullptr, sleep, nullptr), "pthread_create");
}

}  // namespace

absl::Status CheckLeakKind(std::string_view kind, const gpu::Device* device, int ranks) {
  if (kind != "multicast" && kind != kRegistrationLeak) return absl::OkStatus();
  const absl::Status support = device == nullptr
                                   ? absl::FailedPreconditionError("the host backend has none")
                                   : nvls::MulticastSupport(*device);
  if (support.ok()) return kind == kRegistrationLeak ? CheckRegistrationLeaks(ranks) : support;
  return Usage("--leak=", kind, " needs multicast, and ", support.message(),
               "; leak another kind, or use the simulator (./run sim)");
}

absl::Status Leak(std::string_view kind, const gpu::Device* device, Lockstep& lockstep) {
  if (kind == "communicator") {
    return device != nullptr ? LeakNcclCommunicator() : lockstep.job().LeakMpiCommunicator();
  }
  if (kind == "multicast") return LeakMulticast(*device);
  if (kind == kRegistrationLeak) return LeakRegistration(lockstep);
  if (kind == "thread") return LeakThread();
  if (kind == "fd") {
    return open("/dev/null", O_RDONLY | O_CLOEXEC) < 0 ? absl::ErrnoToStatus(errno, "open")
                                                       : absl::OkStatus();
  }
  if (kind == "mmap") {
    const void* const pages =
        mmap(nullptr, kHeapBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? absl::ErrnoToStatus(errno, "mmap") : absl::OkStatus();
  }
  if (kind == "memory" && device != nullptr) {
    CUdeviceptr address = 0;
    return COHORT_CU(device->driver(), cuMemAlloc, &address, kGpuBytes);
  }
  void* volatile block = std::malloc(kHeapBytes);  // Volatile, or the compiler drops the call.
  return block != nullptr ? absl::OkStatus() : absl::ResourceExhaustedError("malloc failed");
}

}  // namespace cohort::tools::stress
