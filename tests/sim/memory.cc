// Device and pinned memory, virtual memory management and multicast. All of it is host memory.
#include <cupti.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "tests/sim/driver.h"
#include "tests/sim/process.h"
#include "tests/sim/world.h"

namespace cohort::test::model {
namespace {

using Handle = CUmemGenericAllocationHandle;

// What a handle stands for: memory from cuMemCreate, or a multicast object.
struct Physical {
  struct Binding {
    std::unique_ptr<Hold> hold;
    std::unique_ptr<Hold> memory;
    Counted counted{"bindings"};
  };

  explicit Physical(std::unique_ptr<Hold> held)
      : hold(std::move(held)), counted(multicast() ? "multicast objects" : "allocations") {}
  const Object& object() const { return hold->object(); }
  bool multicast() const { return object().kind == Object::kMulticast; }

  const std::unique_ptr<Hold> hold;
  const Counted counted;
  const Handle handle = NewHandleValue();
  int references = 0;
  std::list<Binding> bindings;
};

struct Region {
  enum Kind { kDevice, kPinned, kMapping, kReservation };
  static constexpr const char* kCounted[] = {"allocations", "pinned buffers", "mappings",
                                             "reservations"};
  static constexpr const char* kMakers[] = {"cuMemAlloc", "cuMemHostAlloc", "cuMemMap",
                                            "cuMemAddressReserve"};

  Region(Kind which, Range where) : kind(which), range(where), counted(kCounted[which]) {}

  const Kind kind;
  const Range range;
  const Counted counted;
  Range pages;  // What to give back to the system.
  CUdevice device = -1;
  std::unique_ptr<Hold> hold;
  std::shared_ptr<Physical> mapped;
  bool accessible = false;
};
using Regions = std::map<CUdeviceptr, Region>;

struct AddressSpace {
  std::mutex mutex;
  std::map<Handle, std::shared_ptr<Physical>> handles;
  Regions regions;
  Regions reservations;
};

AddressSpace& space() { return Immortal<AddressSpace>(); }

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
bool Aligned(size_t bits) { return bits % kGranularity == 0; }

CUdeviceptr MapPages(CUdeviceptr address, size_t size, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* pages = mmap(Pointer(address), size, protection, flags, -1, 0);
  return pages == MAP_FAILED ? 0 : reinterpret_cast<CUdeviceptr>(pages);
}

Region& Add(Regions& regions, Region::Kind kind, Range range) {
  return regions.try_emplace(range.address, kind, range).first->second;
}

Region* Containing(Regions& regions, CUdeviceptr address) {
  auto found = regions.upper_bound(address);
  if (found == regions.begin()) return nullptr;
  return (--found)->second.range.Contains(address, 1) ? &found->second : nullptr;
}

bool AnyRegionIn(Range range) {
  const auto next = space().regions.lower_bound(range.address);
  return Containing(space().regions, range.address) ||
         (next != space().regions.end() && range.Contains(next->first, 1));
}

// The region that a release call names, which must be exactly one that its counterpart gave.
Region& Exactly(Regions& regions, const std::string& call, Region::Kind kind, Range range) {
  const auto found = regions.find(range.address);
  if (found == regions.end()) {
    Misuse(call + " of an address that is already released, or not from " + Region::kMakers[kind]);
  }
  Region& region = found->second;
  if (region.kind != kind) Misuse(call + " of memory from " + Region::kMakers[region.kind]);
  if (kind >= Region::kMapping && range.size != region.range.size) {
    Misuse(call + " with size " + std::to_string(range.size) + ", not " +
           std::to_string(region.range.size));
  }
  return region;
}

Handle Retain(const std::shared_ptr<Physical>& physical) {
  ++physical->references;
  space().handles[physical->handle] = physical;
  return physical->handle;
}

CUresult Adopt(std::unique_ptr<Hold> hold, Handle* handle) {
  if (!hold) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(space().mutex);
  *handle = Retain(std::make_shared<Physical>(std::move(hold)));
  return CUDA_SUCCESS;
}

std::shared_ptr<Physical> Find(Handle handle) {
  const std::lock_guard lock(space().mutex);
  const auto found = space().handles.find(handle);
  if (found == space().handles.end()) Misuse("use of a memory handle that is released or null");
  return found->second;
}

CUresult CheckHandleTypes(uint64_t types) {
  return types & CU_MEM_HANDLE_TYPE_FABRIC && !HasFabric() ? CUDA_ERROR_NOT_PERMITTED
                                                           : CUDA_SUCCESS;
}

CUresult Allocate(Region::Kind kind, size_t size, CUdeviceptr& address) {
  SIM_TRY(CheckUnsafeCall());
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  std::unique_ptr<Hold> hold;
  if (kind == Region::kDevice) {
    hold = Hold::Create({.size = size, .gpu = WorldGpuOf(CurrentDevice())});
    if (!hold) return CUDA_ERROR_OUT_OF_MEMORY;
  }
  address = MapPages(0, size, PROT_READ | PROT_WRITE);
  if (address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(space().mutex);
  Region& region = Add(space().regions, kind, {address, size});
  region.device = CurrentDevice();
  region.hold = std::move(hold);
  return CUDA_SUCCESS;
}

CUresult Free(const char* call, Region::Kind kind, CUdeviceptr address) {
  if (address == 0) return CUDA_SUCCESS;
  SIM_TRY(CheckUnsafeCall());
  std::unique_lock lock(space().mutex);
  const CUdevice device = Exactly(space().regions, call, kind, {address}).device;
  lock.unlock();
  WaitForDevice(device);
  lock.lock();
  munmap(Pointer(address), Exactly(space().regions, call, kind, {address}).range.size);
  space().regions.erase(address);
  return CUDA_SUCCESS;
}

CUresult Bind(Physical& group, size_t offset, const Physical& memory, size_t memory_offset,
              size_t size) {
  if (!group.multicast() || memory.multicast() || size == 0 ||
      !Aligned(offset | memory_offset | size) || offset + size > group.object().size ||
      memory_offset + size > memory.object().size ||
      (group.object().handle_types != 0 && memory.object().handle_types == 0)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  group.hold->WaitForAllDevices();
  const int gpu = memory.object().gpu;
  if (!group.hold->HasDevice(gpu)) return CUDA_ERROR_INVALID_DEVICE;
  const std::lock_guard lock(space().mutex);
  for (const Physical::Binding& binding : group.bindings) {
    const Object& old = binding.hold->object();
    if (old.gpu == gpu && offset < old.offset + old.size && old.offset < offset + size) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  std::unique_ptr<Hold> hold = Hold::Create({.kind = Object::kBinding,
                                             .size = size,
                                             .gpu = gpu,
                                             .key = group.hold->id(),
                                             .offset = offset,
                                             .memory = memory.hold->id(),
                                             .memory_offset = memory_offset});
  if (!hold || !group.hold->TakeSlot()) return CUDA_ERROR_OUT_OF_MEMORY;
  Physical::Binding& binding = group.bindings.emplace_back();
  binding.hold = std::move(hold);
  binding.memory = Hold::Find(memory.hold->id());
  return CUDA_SUCCESS;
}

// One end of a copy.
struct Place {
  void Write(const void* data, size_t size) const {
    if (const auto multicast = group.lock()) return multicast->hold->Broadcast(offset, data, size);
    std::memmove(Pointer(address), data, size);
  }

  CUdeviceptr address = 0;
  bool pageable = false;
  bool multicast = false;
  std::weak_ptr<Physical> group;
  size_t offset = 0;
};

CUresult Locate(CUdeviceptr address, size_t size, Place& place) {
  const std::lock_guard lock(space().mutex);
  const Region* region = Containing(space().regions, address);
  place.address = address;
  place.pageable = region == nullptr;
  if (!region) {
    const bool unmapped = address == 0 || Containing(space().reservations, address);
    return unmapped ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
  }
  if (!region->mapped) {
    return region->range.Contains(address, size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }
  place.multicast = region->mapped->multicast();
  if (place.multicast) place.group = region->mapped;
  place.offset = address - region->range.address;
  const Region* last = Containing(space().regions, address + size - 1);
  return region->accessible && last && last->accessible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult Enqueue(CUstream stream, const Work& work) {
  return Launch(CurrentDevice(), {stream}, [work] { return work; });
}

// Runs a call's body between CUPTI's two callbacks.
template <typename Parameters>
struct Traced {
  template <typename Body>
  CUresult operator()(Body body) const {
    uint64_t correlation = 0;
    Trace(symbol, id, &parameters, nullptr, &correlation);
    CUresult result = Admit(symbol, needs);
    if (result == CUDA_SUCCESS) result = body();
    Trace(symbol, id, &parameters, &result, &correlation);
    return result;
  }

  const char* symbol;
  uint32_t id;
  Needs needs;
  Parameters parameters;
};
#define SIM_TRACED(name, needs, ...)                              \
  Traced<name##_params> {                                         \
    #name, CUPTI_DRIVER_TRACE_CBID_##name, needs, { __VA_ARGS__ } \
  }

}  // namespace

std::optional<Range> MappingAt(CUdeviceptr address) {
  const std::lock_guard lock(space().mutex);
  const Region* region = Containing(space().regions, address);
  if (!region || !region->mapped || region->mapped->multicast()) return std::nullopt;
  return region->range;
}

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  SIM_ADMIT(kContext);
  *total = GpuBytes();
  *free = GpuBytes() - GpuBytesInUse(WorldGpuOf(CurrentDevice()));
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  SIM_ADMIT(kContext);
  const std::lock_guard lock(space().mutex);
  const Region* region = Containing(space().regions, address);
  if (region == nullptr) return CUDA_ERROR_NOT_FOUND;
  *base = region->range.address;
  *size = region->range.size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  SIM_ADMIT(kInit);
  const std::lock_guard lock(space().mutex);
  const Region* region = Containing(space().regions, address);
  if (region == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) {
    *static_cast<int*>(value) = region->mapped ? region->mapped->object().handle_types : 0;
  } else if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) {
    *static_cast<CUmemoryPool*>(value) = nullptr;
  } else {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return SIM_TRACED(cuMemAlloc_v2, kContext, address,
                    size)([&] { return Allocate(Region::kDevice, size, *address); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return SIM_TRACED(cuMemFree_v2, kContext,
                    address)([&] { return Free("cuMemFree", Region::kDevice, address); });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned flags) {
  return SIM_TRACED(cuMemHostAlloc, kContext, pointer, size, flags)([&] {
    CUdeviceptr address = 0;
    SIM_TRY(Allocate(Region::kPinned, size, address));
    *pointer = Pointer(address);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return SIM_TRACED(cuMemFreeHost, kContext, pointer)([&] {
    return Free("cuMemFreeHost", Region::kPinned, reinterpret_cast<CUdeviceptr>(pointer));
  });
}

// Pageable memory is read before the call returns, and written before it returns. All other memory
// is touched only when the stream gets there.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  SIM_ADMIT(kContext);
  if (size == 0) return CUDA_SUCCESS;
  Place target, source;
  SIM_TRY(Locate(to, size, target));
  SIM_TRY(Locate(from, size, source));
  if (source.multicast) return CUDA_ERROR_INVALID_VALUE;
  const bool eager = !IsCapturing(stream);
  if (eager && source.pageable && !target.pageable) {
    const auto staged = std::make_shared<std::string>(static_cast<char*>(Pointer(from)), size);
    return Enqueue(stream, [=] { target.Write(staged->data(), size); });
  }
  SIM_TRY(Enqueue(stream, [=] { target.Write(Pointer(from), size); }));
  return eager && target.pageable ? WaitForStream(stream) : CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  SIM_ADMIT(kContext);
  if (size == 0) return CUDA_SUCCESS;
  Place target;
  SIM_TRY(Locate(to, size, target));
  if (target.pageable) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(stream, [=] {
    if (target.multicast) return target.Write(std::string(size, value).data(), size);
    std::memset(Pointer(to), value, size);
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  SIM_ADMIT(kInit);
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(Handle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  return SIM_TRACED(cuMemCreate, kInit, handle, size, properties, flags)([&] {
    if (size == 0 || !Aligned(size) || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (!IsDevice(properties->location.id)) return CUDA_ERROR_INVALID_DEVICE;
    const uint64_t types = properties->requestedHandleTypes;
    SIM_TRY(CheckHandleTypes(types));
    const int gpu = WorldGpuOf(properties->location.id);
    return Adopt(Hold::Create({.size = size, .gpu = gpu, .handle_types = types}), handle);
  });
}

CUresult cuMemRelease(Handle handle) {
  return SIM_TRACED(cuMemRelease, kInit, handle)([&] {
    const std::lock_guard lock(space().mutex);
    const auto found = space().handles.find(handle);
    if (found == space().handles.end()) Misuse("cuMemRelease of a handle that is already released");
    if (--found->second->references == 0) space().handles.erase(found);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRetainAllocationHandle(Handle* handle, void* pointer) {
  return SIM_TRACED(cuMemRetainAllocationHandle, kInit, handle, pointer)([&] {
    const std::lock_guard lock(space().mutex);
    const Region* region = Containing(space().regions, reinterpret_cast<CUdeviceptr>(pointer));
    if (!region || !region->mapped) return CUDA_ERROR_INVALID_VALUE;
    *handle = Retain(region->mapped);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return SIM_TRACED(cuMemAddressReserve, kInit, address, size, alignment, hint, flags)([&] {
    if (size == 0 || !Aligned(size)) return CUDA_ERROR_INVALID_VALUE;
    const size_t step = std::max(alignment, kGranularity);
    const Range pages = {MapPages(0, size + step, PROT_NONE), size + step};
    if (pages.address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (pages.address + step - 1) / step * step;
    const std::lock_guard lock(space().mutex);
    Add(space().reservations, Region::kReservation, {*address, size}).pages = pages;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return SIM_TRACED(cuMemAddressFree, kInit, address, size)([&] {
    const std::lock_guard lock(space().mutex);
    const Region& region =
        Exactly(space().reservations, "cuMemAddressFree", Region::kReservation, {address, size});
    if (AnyRegionIn(region.range)) return CUDA_ERROR_INVALID_VALUE;
    munmap(Pointer(region.pages.address), region.pages.size);
    space().reservations.erase(address);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, Handle handle,
                  unsigned long long flags) {
  return SIM_TRACED(cuMemMap, kInit, address, size, offset, handle, flags)([&] {
    const std::shared_ptr<Physical> physical = Find(handle);
    if (size == 0 || offset != 0 || !Aligned(address | size) || size > physical->object().size) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (physical->multicast()) physical->hold->WaitForAllDevices();
    const std::lock_guard lock(space().mutex);
    const Region* reserved = Containing(space().reservations, address);
    if (!reserved || !reserved->range.Contains(address, size) || AnyRegionIn({address, size})) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    Add(space().regions, Region::kMapping, {address, size}).mapped = physical;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return SIM_TRACED(cuMemUnmap, kInit, address, size)([&] {
    const std::lock_guard lock(space().mutex);
    if (Exactly(space().regions, "cuMemUnmap", Region::kMapping, {address, size}).accessible) {
      MapPages(address, size, PROT_NONE);
    }
    space().regions.erase(address);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  return SIM_TRACED(cuMemSetAccess, kInit, address, size, access, count)([&] {
    if (count == 0) return CUDA_ERROR_INVALID_VALUE;
    const std::lock_guard lock(space().mutex);
    for (CUdeviceptr next = address; next < address + size;) {
      Region* region = Containing(space().regions, next);
      if (!region || !region->mapped) return CUDA_ERROR_INVALID_VALUE;
      const Range range = region->range;
      next = range.address + range.size;
      if (region->accessible || access->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) continue;
      region->accessible = true;
      // Only copies and fills can write through a multicast address.
      if (region->mapped->multicast()) continue;
      region->mapped->hold->Map(Pointer(range.address), range.size, PROT_READ | PROT_WRITE);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemExportToShareableHandle(void* shared, Handle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  return SIM_TRACED(cuMemExportToShareableHandle, kInit, shared, handle, type, flags)([&] {
    const std::shared_ptr<Physical> physical = Find(handle);
    if ((physical->object().handle_types & type) == 0) return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
      const uint64_t id = physical->hold->id();
      std::memcpy(std::memset(shared, 0, sizeof(CUmemFabricHandle)), &id, sizeof(id));
    } else {
      *static_cast<int*>(shared) = physical->hold->Export();
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemImportFromShareableHandle(Handle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  return SIM_TRACED(cuMemImportFromShareableHandle, kInit, handle, shared, type)([&] {
    SIM_TRY(CheckHandleTypes(type));
    uint64_t id = 0;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) std::memcpy(&id, shared, sizeof(id));
    std::unique_ptr<Hold> hold = type == CU_MEM_HANDLE_TYPE_FABRIC
                                     ? Hold::Find(id)
                                     : Hold::Import(reinterpret_cast<intptr_t>(shared));
    return hold ? Adopt(std::move(hold), handle) : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMulticastGetGranularity(size_t* granularity, const CUmulticastObjectProp* properties,
                                   CUmulticastGranularity_flags option) {
  return SIM_TRACED(cuMulticastGetGranularity, kInit, granularity, properties, option)([&] {
    *granularity = kGranularity;
    return HasMulticast() ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
  });
}

CUresult cuMulticastCreate(Handle* handle, const CUmulticastObjectProp* properties) {
  return SIM_TRACED(cuMulticastCreate, kInit, handle, properties)([&] {
    if (!HasMulticast()) return CUDA_ERROR_NOT_SUPPORTED;
    if (properties->size == 0 || !Aligned(properties->size) || properties->numDevices < 2 ||
        properties->numDevices > kMaxMulticastDevices) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    SIM_TRY(CheckHandleTypes(properties->handleTypes));
    return Adopt(Hold::Create({.kind = Object::kMulticast,
                               .size = properties->size,
                               .handle_types = properties->handleTypes,
                               .devices = properties->numDevices}),
                 handle);
  });
}

CUresult cuMulticastAddDevice(Handle handle, CUdevice device) {
  return SIM_TRACED(cuMulticastAddDevice, kInit, handle, device)([&] {
    if (!HasMulticast()) return CUDA_ERROR_NOT_SUPPORTED;
    if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
    const bool added = Find(handle)->hold->AddDevice(WorldGpuOf(device));
    return added ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

CUresult cuMulticastBindMem(Handle handle, size_t offset, Handle memory, size_t memory_offset,
                            size_t size, unsigned long long flags) {
  return SIM_TRACED(cuMulticastBindMem, kInit, handle, offset, memory, memory_offset, size, flags)(
      [&] { return Bind(*Find(handle), offset, *Find(memory), memory_offset, size); });
}

CUresult cuMulticastBindAddr(Handle handle, size_t offset, CUdeviceptr address, size_t size,
                             unsigned long long flags) {
  return SIM_TRACED(cuMulticastBindAddr, kInit, handle, offset, address, size, flags)([&] {
    std::unique_lock lock(space().mutex);
    const Region* region = Containing(space().regions, address);
    if (!region || !region->mapped) return CUDA_ERROR_INVALID_VALUE;
    const std::shared_ptr<Physical> memory = region->mapped;
    const size_t memory_offset = address - region->range.address;
    lock.unlock();
    return Bind(*Find(handle), offset, *memory, memory_offset, size);
  });
}

CUresult cuMulticastUnbind(Handle handle, CUdevice device, size_t offset, size_t size) {
  return SIM_TRACED(cuMulticastUnbind, kInit, handle, device, offset, size)([&] {
    if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
    const std::shared_ptr<Physical> group = Find(handle);
    const std::lock_guard lock(space().mutex);
    const auto matches = [&](const Physical::Binding& binding) {
      const Object& bound = binding.hold->object();
      return bound.gpu == WorldGpuOf(device) && bound.offset == offset && bound.size == size;
    };
    if (group->bindings.remove_if(matches) == 0) {
      Misuse("cuMulticastUnbind with a device, offset and size that no binding has");
    }
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
}  // namespace cohort::test::model
