#include "tools/stress/leaks.h"

#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "gpu/nccl.h"
#include "nvls/capability.h"

namespace cohort::tools::stress {
namespace {

constexpr size_t kHeapBytes = 1 << 20;
constexpr size_t kGpuBytes = 4 << 20;

// A global, since MPI's functions have nowhere else to look.
std::atomic<int64_t> mpi_communicators = 0;

int CountNew(int result, const MPI_Comm* made) {
  if (result == MPI_SUCCESS && *made != MPI_COMM_NULL) ++mpi_communicators;
  return result;
}

absl::Status LeakMpiCommunicator() {
  MPI_Comm communicator = MPI_COMM_NULL;
  if (MPI_Comm_dup(MPI_COMM_SELF, &communicator) == MPI_SUCCESS) return absl::OkStatus();
  return absl::ResourceExhaustedError("MPI_Comm_dup failed");
}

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

absl::Status LeakThread() {
  pthread_t thread = {};
  const auto sleep = [](void*) -> void* {
    while (true) pause();
  };
  return absl::ErrnoToStatus(pthread_create(&thread, nullptr, sleep, nullptr), "pthread_create");
}

}  // namespace

absl::Status CheckLeakKind(std::string_view kind, const gpu::Device* device) {
  if (kind != "multicast") return absl::OkStatus();
  const absl::Status support = device == nullptr
                                   ? absl::FailedPreconditionError("the host backend has none")
                                   : nvls::MulticastSupport(*device);
  if (support.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--leak=multicast needs multicast, and ", support.message(),
                   "; leak another kind, or use the simulator (./run sim)"));
}

absl::Status Leak(std::string_view kind, const gpu::Device* device) {
  if (kind == "communicator") {
    return device != nullptr ? LeakNcclCommunicator() : LeakMpiCommunicator();
  }
  if (kind == "multicast") return LeakMulticast(*device);
  if (kind == "thread") return LeakThread();
  if (kind == "fd") {
    return open("/dev/null", O_RDONLY | O_CLOEXEC) < 0 ? absl::ErrnoToStatus(errno, "open")
                                                       : absl::OkStatus();
  }
  if (kind == "memory" && device != nullptr) {
    CUdeviceptr address = 0;
    return COHORT_CU(device->driver(), cuMemAlloc, &address, kGpuBytes);
  }
  void* volatile block = std::malloc(kHeapBytes);  // Volatile, or the compiler drops the call.
  return block != nullptr ? absl::OkStatus() : absl::ResourceExhaustedError("malloc failed");
}

int64_t LiveMpiCommunicators() { return mpi_communicators; }

}  // namespace cohort::tools::stress

using cohort::tools::stress::CountNew;

int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* made) {
  return CountNew(PMPI_Comm_dup(comm, made), made);
}

int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* made, MPI_Request* request) {
  const int result = PMPI_Comm_idup(comm, made, request);
  if (result == MPI_SUCCESS) ++cohort::tools::stress::mpi_communicators;
  return result;
}

int MPI_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm* made) {
  return CountNew(PMPI_Comm_create(comm, group, made), made);
}

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm* made) {
  return CountNew(PMPI_Comm_create_group(comm, group, tag, made), made);
}

int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm* made) {
  return CountNew(PMPI_Comm_split(comm, color, key, made), made);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm* made) {
  return CountNew(PMPI_Comm_split_type(comm, type, key, info, made), made);
}

int MPI_Comm_free(MPI_Comm* comm) {
  const int result = PMPI_Comm_free(comm);
  if (result == MPI_SUCCESS) --cohort::tools::stress::mpi_communicators;
  return result;
}
