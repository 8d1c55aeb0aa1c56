#include "nvls/capability.h"

#include <algorithm>
#include <array>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "nvls/holdings.h"

namespace cohort::nvls {
namespace {

constexpr std::string_view kBindPayload = "cohort/bind-failure";
constexpr int kOldestMulticastDriver = 12010;
// With this much free, a call that binds memory which already exists was not short of memory.
constexpr size_t kAmpleBytes = 64 << 20;

absl::StatusOr<CUdevice> SecondDevice(const gpu::Device& device) {
  const gpu::Driver& driver = device.driver();
  int count = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuDeviceGetCount, &count));
  for (int step = 1; step < count; ++step) {
    CUdevice other = 0;
    COHORT_RETURN_IF_ERROR(
        COHORT_CU(driver, cuDeviceGet, &other, (device.ordinal() + step) % count));
    COHORT_ASSIGN_OR_RETURN(const bool capable,
                            HasAttribute(driver, other, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED));
    if (capable) return other;
  }
  return absl::FailedPreconditionError(
      "probing multicast slots needs a second GPU with multicast; widen CUDA_VISIBLE_DEVICES");
}

// Leaves `probe.failure` alone unless it can tell.
absl::Status BindSlots(const gpu::Device& device, int wanted, Holdings& held, Probe& probe) {
  const gpu::Driver& driver = device.driver();
  COHORT_RETURN_IF_ERROR(MulticastSupport(device));
  COHORT_ASSIGN_OR_RETURN(const CUdevice second, SecondDevice(device));
  COHORT_ASSIGN_OR_RETURN(const CUmemAllocationProp memory_properties, MemoryProperties(device));
  size_t memory_unit = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMemGetAllocationGranularity, &memory_unit,
                                   &memory_properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  CUmulticastObjectProp properties = {.numDevices = 2,
                                      .size = memory_unit,
                                      .handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .flags = 0};
  size_t multicast_unit = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMulticastGetGranularity, &multicast_unit, &properties,
                                   CU_MULTICAST_GRANULARITY_MINIMUM));
  properties.size = std::max(memory_unit, multicast_unit);

  const auto bind = [&](Handle memory) -> absl::Status {
    COHORT_ASSIGN_OR_RETURN(const Handle object, held.CreateMulticast(properties));
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMulticastAddDevice, object, device.handle()));
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver, cuMulticastAddDevice, object, second));
    return held.Bind(object, memory, properties.size);
  };
  for (; probe.slots < wanted; ++probe.slots) {
    const absl::StatusOr<Handle> memory = held.CreateMemory(properties.size, memory_properties);
    if (absl::IsResourceExhausted(memory.status())) probe.failure = BindFailure::kOutOfMemory;
    COHORT_RETURN_IF_ERROR(memory.status());
    if (absl::Status status = bind(*memory); !status.ok()) {
      probe.failure = Diagnose(device, status);
      return status;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status MulticastSupport(const gpu::Device& device) {
  const gpu::Driver& driver = device.driver();
  if (driver.version < kOldestMulticastDriver) {
    return absl::FailedPreconditionError(absl::StrCat(
        "multicast needs a driver for CUDA 12.1 or later, and this one is for ",
        driver.version / 1000, ".", driver.version % 1000 / 10, "; upgrade the driver"));
  }
  COHORT_ASSIGN_OR_RETURN(
      const bool capable,
      HasAttribute(driver, device.handle(), CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED));
  if (capable) return absl::OkStatus();
  std::array<char, 128> name = {};
  driver.cuDeviceGetName(name.data(), name.size() - 1, device.handle());
  return absl::FailedPreconditionError(absl::StrCat(
      "GPU ", device.ordinal(), " (", name.data(),
      ") reports no multicast support; that takes Hopper or later GPUs joined by NVSwitch, with "
      "Fabric Manager running and MIG off"));
}

absl::Status NvlsSupport(const gpu::Device& device, const gpu::NcclEnvironment& environment) {
  COHORT_RETURN_IF_ERROR(MulticastSupport(device));
  if (environment.Number("NCCL_NVLS_ENABLE") == 0) {
    return absl::FailedPreconditionError("NCCL_NVLS_ENABLE=0 turns NVLS off; unset it to use NVLS");
  }
  return absl::OkStatus();
}

std::string Explain(BindFailure failure) {
  switch (failure) {
    case BindFailure::kNone:
      return "multicast memory can be bound";
    case BindFailure::kSlotsExhausted:
      return "the NVSwitch's multicast slots are exhausted, while GPU memory is not; release "
             "groups or symmetric memory that hold slots, in this job or another, or go without "
             "NVLS";
    case BindFailure::kFabricNotReady:
      return "the NVLink fabric is not ready; try again, and if it lasts check Fabric Manager "
             "(nvidia-smi -q, under Fabric)";
    case BindFailure::kOutOfMemory:
      return "GPU memory is really short; free some, or ask for less";
    case BindFailure::kUnknown:
      break;
  }
  return "it cannot be told why multicast memory could not be bound; the multicast slots may be "
         "exhausted, or Fabric Manager's log may say more";
}

BindFailure Diagnose(const gpu::Device& device, const absl::Status& error) {
  if (error.ok()) return BindFailure::kNone;
  const std::optional<CUresult> code = gpu::DriverCode(error);
  if (code == CUDA_ERROR_SYSTEM_NOT_READY || code == CUDA_ERROR_ILLEGAL_STATE) {
    return BindFailure::kFabricNotReady;
  }
  if (code != CUDA_ERROR_OUT_OF_MEMORY) return BindFailure::kUnknown;
  const gpu::ScopedContext current(device);
  size_t free = 0;
  size_t total = 0;
  if (device.driver().cuMemGetInfo(&free, &total) != CUDA_SUCCESS) return BindFailure::kUnknown;
  return free >= kAmpleBytes ? BindFailure::kSlotsExhausted : BindFailure::kOutOfMemory;
}

absl::Status BindError(BindFailure failure, const absl::Status& error) {
  if (error.ok()) return error;
  absl::StatusCode code = error.code();
  if (failure == BindFailure::kFabricNotReady) code = absl::StatusCode::kUnavailable;
  if (failure == BindFailure::kSlotsExhausted || failure == BindFailure::kOutOfMemory) {
    code = absl::StatusCode::kResourceExhausted;
  }
  return {code, absl::StrCat(Explain(failure), " (", error.message(), ")")};
}

absl::Status WithBindFailure(BindFailure failure, absl::Status error) {
  error.SetPayload(kBindPayload, absl::Cord(std::string(1, static_cast<char>(failure))));
  return error;
}

std::optional<BindFailure> BindFailureOf(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kBindPayload);
  return payload ? std::optional(static_cast<BindFailure>((*payload)[0])) : std::nullopt;
}

Probe ProbeSlots(const std::shared_ptr<const gpu::Device>& device, int wanted) {
  const gpu::ScopedContext current(*device);
  const gpu::ScopedRelaxedCapture relaxed(*device);
  Holdings held(device);
  Probe probe;
  probe.error = BindSlots(*device, wanted, held, probe);
  // The code tells the caller that something stays bound, which matters more than a short count.
  if (const absl::Status released = held.Release(); !released.ok()) {
    probe.error = absl::DataLossError(released.message());
    probe.lost = std::min(held.failed_releases(), std::max(probe.slots, 1));
  }
  if (!probe.error.ok() && probe.failure == BindFailure::kNone) {
    probe.failure = BindFailure::kUnknown;
  }
  return probe;
}

}  // namespace cohort::nvls
