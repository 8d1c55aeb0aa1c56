#include "nvls/holdings.h"

namespace cohort::nvls {

absl::StatusOr<bool> HasAttribute(const gpu::Driver& driver, CUdevice device,
                                  CUdevice_attribute attribute) {
  int value = 0;
  const CUresult result = driver.cuDeviceGetAttribute(&value, attribute, device);
  if (result == CUDA_ERROR_INVALID_VALUE) return false;
  COHORT_RETURN_IF_ERROR(driver.Check(result, "cuDeviceGetAttribute"));
  return value != 0;
}

absl::StatusOr<CUmemAllocationProp> MemoryProperties(const gpu::Device& device) {
  COHORT_ASSIGN_OR_RETURN(
      const bool rdma, HasAttribute(device.driver(), device.handle(),
                                    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device.ordinal();
  properties.allocFlags.gpuDirectRDMACapable = rdma ? 1 : 0;
  return properties;
}

std::optional<Allocation> AllocationAt(const gpu::Device& device, const void* address) {
  const gpu::Driver& driver = device.driver();
  // Both stay zero for an address that the driver does not know.
  uint64_t handle_types = 0;
  CUmemoryPool pool = nullptr;
  driver.cuPointerGetAttribute(&handle_types, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
                               gpu::Address(address));
  if (handle_types == 0) return std::nullopt;
  driver.cuPointerGetAttribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, gpu::Address(address));
  if (pool != nullptr) return std::nullopt;
  CUdeviceptr start = 0;
  size_t bytes = 0;
  if (driver.cuMemGetAddressRange(&start, &bytes, gpu::Address(address)) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return Allocation{reinterpret_cast<std::byte*>(start), bytes};
}

Handle Holdings::Own(Handle handle) {
  undo_.emplace_back([this, handle] { return COHORT_CU(driver(), cuMemRelease, handle); });
  return handle;
}

absl::StatusOr<Handle> Holdings::CreateMemory(size_t bytes, const CUmemAllocationProp& properties) {
  Handle handle = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver(), cuMemCreate, &handle, bytes, &properties, 0));
  return Own(handle);
}

absl::StatusOr<Handle> Holdings::CreateMulticast(const CUmulticastObjectProp& properties) {
  Handle handle = 0;
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver(), cuMulticastCreate, &handle, &properties));
  return Own(handle);
}

absl::StatusOr<Handle> Holdings::Import(void* shareable, CUmemAllocationHandleType type) {
  Handle handle = 0;
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(driver(), cuMemImportFromShareableHandle, &handle, shareable, type));
  return Own(handle);
}

absl::StatusOr<CUdeviceptr> Holdings::Reserve(size_t bytes, size_t alignment) {
  CUdeviceptr address = 0;
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(driver(), cuMemAddressReserve, &address, bytes, alignment, 0, 0));
  undo_.emplace_back([=, this] { return COHORT_CU(driver(), cuMemAddressFree, address, bytes); });
  return address;
}

absl::Status Holdings::MapAt(CUdeviceptr address, Handle handle, size_t bytes) {
  COHORT_RETURN_IF_ERROR(COHORT_CU(driver(), cuMemMap, address, bytes, 0, handle, 0));
  undo_.emplace_back([=, this] { return COHORT_CU(driver(), cuMemUnmap, address, bytes); });
  CUmemAccessDesc access = {};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device_->ordinal();
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return COHORT_CU(driver(), cuMemSetAccess, address, bytes, &access, 1);
}

absl::StatusOr<void*> Holdings::Map(Handle handle, size_t bytes, size_t alignment) {
  COHORT_ASSIGN_OR_RETURN(const CUdeviceptr address, Reserve(bytes, alignment));
  COHORT_RETURN_IF_ERROR(MapAt(address, handle, bytes));
  return reinterpret_cast<void*>(address);
}

absl::StatusOr<Holdings::Mirror> Holdings::MapAgain(const void* start, size_t bytes) {
  const auto* const first = static_cast<const std::byte*>(start);
  std::vector<Allocation> parts;
  for (const std::byte* next = first; next < first + bytes;) {
    const std::optional<Allocation> part = AllocationAt(*device_, next);
    if (!part) return absl::InvalidArgumentError("the buffer reaches beyond its allocation");
    parts.push_back(*part);
    next = part->start + part->bytes;
  }
  const Allocation lead = parts.front();  // Mapped once more, in front.
  parts.insert(parts.begin(), lead);
  COHORT_ASSIGN_OR_RETURN(
      const CUdeviceptr reserved,
      Reserve(lead.bytes + (parts.back().start + parts.back().bytes - lead.start), 0));
  for (CUdeviceptr address = reserved; const Allocation& part : parts) {
    Handle handle = 0;
    COHORT_RETURN_IF_ERROR(COHORT_CU(driver(), cuMemRetainAllocationHandle, &handle, part.start));
    COHORT_RETURN_IF_ERROR(MapAt(address, Own(handle), part.bytes));
    address += part.bytes;
  }
  auto* const allocation = reinterpret_cast<std::byte*>(reserved + lead.bytes);
  return Mirror{allocation, allocation + (first - lead.start)};
}

absl::Status Holdings::Bind(Handle multicast, Handle memory, size_t bytes) {
  COHORT_RETURN_IF_ERROR(
      COHORT_CU(driver(), cuMulticastBindMem, multicast, 0, memory, 0, bytes, 0));
  undo_.emplace_back([=, this] {
    return COHORT_CU(driver(), cuMulticastUnbind, multicast, device_->handle(), 0, bytes);
  });
  return absl::OkStatus();
}

absl::Status Holdings::Release() {
  if (undo_.empty()) return absl::OkStatus();
  const gpu::ScopedContext current(*device_);
  const gpu::ScopedRelaxedCapture relaxed(*device_);
  absl::Status status;
  for (; !undo_.empty(); undo_.pop_back()) {
    const absl::Status undone = undo_.back()();
    failed_releases_ += undone.ok() ? 0 : 1;
    status.Update(undone);
  }
  return status;
}

}  // namespace cohort::nvls
