#pragma once

#include <array>
#include <string>
#include <string_view>

#include "witness/growth.h"

namespace cohort::witness {

// What the witness counts. All are of this process alone, but for kGpuMemoryBytes.
enum class Resource {
  // From the driver's own calls, whoever made them.
  kMulticastObjects,
  kMulticastBindings,
  kMulticastBoundBytes,
  kAllocations,  // Physical memory from cuMemCreate, or imported from a peer.
  kAllocationBytes,
  kDeviceAllocations,  // From cuMemAlloc, and so cudaMalloc.
  kDeviceAllocationBytes,
  kPinnedAllocations,
  kPinnedBytes,
  kMappings,
  kMappedBytes,
  kReservations,
  kReservedBytes,
  kBindingsMade,
  kBindingsFreed,
  // From the operating system and the allocator.
  kDescriptors,
  kThreads,
  kHeapBytes,
  kSharedMemorySegments,
  // From cuMemGetInfo.
  kGpuMemoryBytes,
  // As in ProcessMemory. The C API numbers resources, so new ones come last.
  kHostMappedBytes,
  kStackBytes,
  kHeapFreeBytes,
};

struct ResourceInfo {
  Resource resource;
  std::string_view name;   // For machines; it never changes.
  std::string_view label;  // For people.
  bool bytes = false;
  bool cumulative = false;  // A running total or a cache, whose growth is no leak.
  GrowthRule rule = {};
};

// In the order of Resource.
inline constexpr auto kResources = std::to_array<ResourceInfo>({
    {Resource::kMulticastObjects, "multicast_objects", "multicast objects"},
    {Resource::kMulticastBindings, "multicast_bindings", "multicast bindings"},
    {Resource::kMulticastBoundBytes, "multicast_bound_bytes", "memory bound to multicast", true},
    {Resource::kAllocations, "allocations", "physical allocations"},
    {Resource::kAllocationBytes, "allocation_bytes", "memory in physical allocations", true},
    {Resource::kDeviceAllocations, "device_allocations", "cuMemAlloc allocations"},
    {Resource::kDeviceAllocationBytes, "device_allocation_bytes", "memory from cuMemAlloc", true},
    {Resource::kPinnedAllocations, "pinned_allocations", "pinned host allocations"},
    {Resource::kPinnedBytes, "pinned_bytes", "pinned host memory", true},
    {Resource::kMappings, "mappings", "mappings"},
    {Resource::kMappedBytes, "mapped_bytes", "mapped memory", true},
    {Resource::kReservations, "reservations", "address reservations"},
    {Resource::kReservedBytes, "reserved_bytes", "reserved address space", true},
    {Resource::kBindingsMade, "bindings_made", "multicast bindings made", false, true},
    {Resource::kBindingsFreed, "bindings_freed", "multicast bindings freed", false, true},
    {Resource::kDescriptors, "descriptors", "file descriptors"},
    {Resource::kThreads, "threads", "threads"},
    {Resource::kHeapBytes, "heap_bytes", "heap in use", true, false, {.noise = 64 << 10}},
    {Resource::kSharedMemorySegments, "shared_memory_segments", "shared-memory segments"},
    {Resource::kGpuMemoryBytes,
     "gpu_memory_bytes",
     "GPU memory in use (whole device, all processes)",
     true,
     false,
     {.noise = 1 << 20}},
    // Any page is a rise.
    {Resource::kHostMappedBytes,
     "host_mapped_bytes",
     "host memory from mmap",
     true,
     false,
     {.noise = 1 << 10}},
    // glibc keeps 40 MiB of spare stacks, which is too little for three rises.
    {Resource::kStackBytes, "stack_bytes", "thread stacks", true, false, {.noise = 14 << 20}},
    {Resource::kHeapFreeBytes, "heap_free_bytes", "free memory in malloc's arenas", true, true},
});

constexpr const ResourceInfo& Info(Resource resource) {
  return kResources[static_cast<size_t>(resource)];
}

// "3", "0.33" or, for bytes, "1.5 MiB".
std::string FormatAmount(double amount, bool bytes);

}  // namespace cohort::witness
