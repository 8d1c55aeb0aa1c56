#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gpu/device.h"

namespace cohort::nvls {

using Handle = CUmemGenericAllocationHandle;

// Whether the device has a capability. A driver too old to know of it has not.
absl::StatusOr<bool> HasAttribute(const gpu::Driver& driver, CUdevice device,
                                  CUdevice_attribute attribute);

// Pinned memory on the device, as NCCL needs it for registration.
absl::StatusOr<CUmemAllocationProp> MemoryProperties(const gpu::Device& device);

struct Allocation {
  std::byte* start = nullptr;
  size_t bytes = 0;
};

// The mapping that holds an address, if it is of shareable memory from cuMemCreate, as
// ncclMemAlloc's is. The device must be current.
std::optional<Allocation> AllocationAt(const gpu::Device& device, const void* address);

// The driver's virtual-memory calls, each of which enrols its own release. The device must be
// current for all but Release. Not thread-safe.
class Holdings {
 public:
  struct Mirror {
    std::byte* allocation;  // Where the first allocation starts. What lies before is mapped too.
    std::byte* same;        // Where the range that was asked for starts.
  };

  explicit Holdings(std::shared_ptr<const gpu::Device> device) : device_(std::move(device)) {}
  ~Holdings() { Release().IgnoreError(); }
  Holdings(const Holdings&) = delete;
  Holdings& operator=(const Holdings&) = delete;

  absl::StatusOr<Handle> CreateMemory(size_t bytes, const CUmemAllocationProp& properties);
  absl::StatusOr<Handle> CreateMulticast(const CUmulticastObjectProp& properties);
  absl::StatusOr<Handle> Import(void* shareable, CUmemAllocationHandleType type);

  // Reserves an address range, maps the handle there and lets the device read and write it.
  absl::StatusOr<void*> Map(Handle handle, size_t bytes, size_t alignment);

  // Maps the allocations behind a range a second time. AllocationAt must know them.
  absl::StatusOr<Mirror> MapAgain(const void* start, size_t bytes);

  // Blocks until all devices have been added to the object, as does mapping it.
  absl::Status Bind(Handle multicast, Handle memory, size_t bytes);

  // Undoes everything, the latest first. Carries on past errors and returns the first.
  absl::Status Release();
  int failed_releases() const { return failed_releases_; }

 private:
  const gpu::Driver& driver() const { return device_->driver(); }
  Handle Own(Handle handle);
  absl::StatusOr<CUdeviceptr> Reserve(size_t bytes, size_t alignment);
  absl::Status MapAt(CUdeviceptr address, Handle handle, size_t bytes);

  const std::shared_ptr<const gpu::Device> device_;
  std::vector<std::function<absl::Status()>> undo_;
  int failed_releases_ = 0;
};

}  // namespace cohort::nvls
