// Multicast objects. Nothing is behind a mapping of one: only its reservation is real.
#include <cupti.h>

#include <atomic>
#include <map>
#include <utility>

#include "tools/switch/driver/calls.h"
#include "tools/switch/driver/devices.h"
#include "tools/switch/driver/guard.h"
#include "tools/switch/driver/hook.h"

// Runs `body` as the emulated call `name`, whose arguments follow.
#define COHORT_EMULATE(name, by_nccl, body, ...)                                      \
  [&](const name##_params& parameters, bool nccl) {                                   \
    return Emulate({#name, CUPTI_DRIVER_TRACE_CBID_##name, &parameters, nccl}, body); \
  }({__VA_ARGS__}, by_nccl)
#define COHORT_BY_NCCL (NcclVersionAt(COHORT_CALLER) != 0)

namespace cohort::tools::nvswitch {
namespace {

using Handle = CUmemGenericAllocationHandle;
using Flags = unsigned long long;

constexpr size_t kMinimumUnit = size_t{2} << 20;
constexpr size_t kRecommendedUnit = size_t{512} << 20;
constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// The driver's own handles are addresses, and so never have these high bits. It would crash on one
// of these, so even a released one must not get there: NCCL exports one after a failed AddDevice.
constexpr Handle kHandleMark = Handle{0x5717} << 48;
bool IsMulticast(Handle handle) { return handle >> 48 == kHandleMark >> 48; }

// This process's part in an object, which lasts while it has the handle or a mapping.
class Member {
 public:
  explicit Member(std::unique_ptr<Pool::Hold> hold) : hold_(std::move(hold)) {}

  Pool::Hold& hold() { return *hold_; }

  CUresult Bind(size_t offset, size_t size, bool by_nccl) {
    if (size == 0 || (offset | size) % kMinimumUnit != 0 || size > hold_->size() ||
        offset > hold_->size() - size) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    hold_->AwaitDevices();
    const std::lock_guard lock(mutex_);
    for (const auto& [start, length] : bindings_) {
      if (start < offset + size && offset < start + length) return CUDA_ERROR_INVALID_VALUE;
    }
    if (!hold_->TakeSlot(by_nccl)) return CUDA_ERROR_OUT_OF_MEMORY;
    bindings_[offset] = size;
    return CUDA_SUCCESS;
  }

  CUresult Unbind(size_t offset, size_t size) {
    const std::lock_guard lock(mutex_);
    const auto binding = bindings_.find(offset);
    if (binding == bindings_.end() || binding->second != size) return CUDA_ERROR_INVALID_VALUE;
    bindings_.erase(binding);
    return CUDA_SUCCESS;
  }

  bool bound() {
    const std::lock_guard lock(mutex_);
    return !bindings_.empty();
  }

 private:
  const std::unique_ptr<Pool::Hold> hold_;
  std::mutex mutex_;
  std::map<size_t, size_t> bindings_;  // Sizes, by offset.
};

// Members by handle, or by the address of a mapping.
class Members {
 public:
  bool Add(uint64_t key, std::shared_ptr<Member> member) {
    const std::lock_guard lock(mutex_);
    return members_.emplace(key, std::move(member)).second;
  }
  std::shared_ptr<Member> Find(uint64_t key) {
    const std::lock_guard lock(mutex_);
    const auto found = members_.find(key);
    return found != members_.end() ? found->second : nullptr;
  }
  CUresult Erase(uint64_t key) {
    const std::lock_guard lock(mutex_);
    return members_.erase(key) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Member>> members_;
};

struct Tables {
  std::atomic<Handle> last_handle = kHandleMark;
  Members handles;
  Members mappings;
};
Tables& tables() { return Immortal<Tables>(); }

CUresult NewHandle(std::unique_ptr<Pool::Hold> hold, Handle* handle) {
  if (hold == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = ++tables().last_handle;
  tables().handles.Add(*handle, std::make_shared<Member>(std::move(hold)));
  return CUDA_SUCCESS;
}

// Between adding its device and binding, NCCL queues a memset. If it then fails or is aborted, it
// unmaps that memory at once. On a GPU that ranks take turns on, the memset would run late and
// fault.
thread_local bool memset_may_be_queued = false;

CUresult Bind(Handle handle, size_t offset, size_t size, bool by_nccl) {
  const std::shared_ptr<Member> member = tables().handles.Find(handle);
  const CUresult result = member ? member->Bind(offset, size, by_nccl) : CUDA_ERROR_INVALID_VALUE;
  if (result == CUDA_SUCCESS) memset_may_be_queued = false;
  return result;
}

// A shareable object takes only shareable memory, which cudaMalloc's is not.
bool Suits(Handle handle, CUdeviceptr address) {
  const std::shared_ptr<Member> member = tables().handles.Find(handle);
  uint64_t types = 0;
  const CUresult known = COHORT_REAL(cuPointerGetAttribute, &types,
                                     CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, address);
  return member && known == CUDA_SUCCESS && (types != 0 || member->hold().handle_types() == 0);
}

}  // namespace

COHORT_HOOK(cuMulticastGetGranularity, 0, size_t* unit, const CUmulticastObjectProp* properties,
            CUmulticastGranularity_flags option) {
  if (unit == nullptr || properties == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *unit = option == CU_MULTICAST_GRANULARITY_MINIMUM ? kMinimumUnit : kRecommendedUnit;
  return CUDA_SUCCESS;
}

COHORT_HOOK(cuMulticastCreate, 0, Handle* handle, const CUmulticastObjectProp* wanted) {
  const auto create = [&] {
    if (handle == nullptr || wanted == nullptr || wanted->numDevices < 2 ||
        wanted->numDevices > kGpus || wanted->size == 0 || wanted->size % kMinimumUnit != 0) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (wanted->handleTypes & CU_MEM_HANDLE_TYPE_FABRIC) return CUDA_ERROR_NOT_PERMITTED;
    return NewHandle(NodePool().NewObject(wanted->numDevices, wanted->size, wanted->handleTypes),
                     handle);
  };
  return COHORT_EMULATE(cuMulticastCreate, COHORT_BY_NCCL, create, handle, wanted);
}

// All of a process's devices are the same, so each call counts as another.
COHORT_HOOK(cuMulticastAddDevice, 0, Handle handle, CUdevice device) {
  const bool by_nccl = COHORT_BY_NCCL;
  memset_may_be_queued = by_nccl;
  Immortal<Guard>().Joined();
  const auto add = [&] {
    if (device < 0 || device >= kGpus) return CUDA_ERROR_INVALID_DEVICE;
    const std::shared_ptr<Member> member = tables().handles.Find(handle);
    return member && member->hold().AddDevice() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  };
  return COHORT_EMULATE(cuMulticastAddDevice, by_nccl, add, handle, device);
}

COHORT_HOOK(cuMulticastBindMem, 0, Handle handle, size_t offset, Handle memory, size_t from,
            size_t size, Flags flags) {
  const bool by_nccl = COHORT_BY_NCCL;
  const auto bind = [&] { return Bind(handle, offset, size, by_nccl); };
  return COHORT_EMULATE(cuMulticastBindMem, by_nccl, bind, handle, offset, memory, from, size,
                        flags);
}

COHORT_HOOK(cuMulticastBindAddr, 0, Handle handle, size_t offset, CUdeviceptr address, size_t size,
            Flags flags) {
  const bool by_nccl = COHORT_BY_NCCL;
  const auto bind = [&] {
    return Suits(handle, address) ? Bind(handle, offset, size, by_nccl) : CUDA_ERROR_INVALID_VALUE;
  };
  return COHORT_EMULATE(cuMulticastBindAddr, by_nccl, bind, handle, offset, address, size, flags);
}

COHORT_HOOK(cuMulticastUnbind, 0, Handle handle, CUdevice device, size_t offset, size_t size) {
  const auto unbind = [&] {
    const std::shared_ptr<Member> member = tables().handles.Find(handle);
    return member ? member->Unbind(offset, size) : CUDA_ERROR_INVALID_VALUE;
  };
  return COHORT_EMULATE(cuMulticastUnbind, COHORT_BY_NCCL, unbind, handle, device, offset, size);
}

COHORT_HOOK(cuMemExportToShareableHandle, 0, void* shared, Handle handle,
            CUmemAllocationHandleType type, Flags flags) {
  if (!IsMulticast(handle)) {
    return COHORT_REAL(cuMemExportToShareableHandle, shared, handle, type, flags);
  }
  const auto share = [&] {
    const std::shared_ptr<Member> member = tables().handles.Find(handle);
    if (!member || shared == nullptr || (member->hold().handle_types() & type) != kDescriptor) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    const int descriptor = member->hold().Export();
    *static_cast<int*>(shared) = descriptor;
    return descriptor >= 0 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
  };
  return COHORT_EMULATE(cuMemExportToShareableHandle, COHORT_BY_NCCL, share, shared, handle, type,
                        flags);
}

COHORT_HOOK(cuMemImportFromShareableHandle, 0, Handle* handle, void* shared,
            CUmemAllocationHandleType type) {
  const int descriptor = reinterpret_cast<intptr_t>(shared);
  if (type != kDescriptor || handle == nullptr || !NodePool().IsObject(descriptor)) {
    return COHORT_REAL(cuMemImportFromShareableHandle, handle, shared, type);
  }
  const auto adopt = [&] { return NewHandle(NodePool().Import(descriptor), handle); };
  return COHORT_EMULATE(cuMemImportFromShareableHandle, COHORT_BY_NCCL, adopt, handle, shared,
                        type);
}

COHORT_HOOK(cuMemGetAllocationPropertiesFromHandle, 0, CUmemAllocationProp* properties,
            Handle handle) {
  if (IsMulticast(handle)) return CUDA_ERROR_NOT_SUPPORTED;
  return COHORT_REAL(cuMemGetAllocationPropertiesFromHandle, properties, handle);
}

COHORT_HOOK(cuMemRelease, 0, Handle handle) {
  if (!IsMulticast(handle)) return COHORT_REAL(cuMemRelease, handle);
  const auto release = [&] { return tables().handles.Erase(handle); };
  return COHORT_EMULATE(cuMemRelease, COHORT_BY_NCCL, release, handle);
}

COHORT_HOOK(cuMemMap, 0, CUdeviceptr address, size_t size, size_t offset, Handle handle,
            Flags flags) {
  Immortal<Guard>().CheckSteering();  // A child that shares its parent's objects adds no device.
  if (!IsMulticast(handle)) return COHORT_REAL(cuMemMap, address, size, offset, handle, flags);
  const bool by_nccl = COHORT_BY_NCCL;
  const auto map = [&] {
    const std::shared_ptr<Member> member = tables().handles.Find(handle);
    if (!member || size == 0 || offset != 0 || size > member->hold().size()) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    member->hold().AwaitDevices();
    if (!tables().mappings.Add(address, member)) return CUDA_ERROR_INVALID_VALUE;
    // Of NCCL's objects, only the one for windows is mapped before it is bound.
    const Guard::User user = !by_nccl          ? Guard::kProgram
                             : member->bound() ? Guard::kNccl
                                               : Guard::kWindows;
    Immortal<Guard>().Mapped(address, size, user);
    return CUDA_SUCCESS;
  };
  return COHORT_EMULATE(cuMemMap, by_nccl, map, address, size, offset, handle, flags);
}

COHORT_HOOK(cuMemUnmap, 0, CUdeviceptr address, size_t size) {
  if (std::exchange(memset_may_be_queued, false))
    COHORT_REAL(cuStreamSynchronize, CU_STREAM_LEGACY);
  if (!tables().mappings.Find(address)) return COHORT_REAL(cuMemUnmap, address, size);
  const auto unmap = [&] {
    Immortal<Guard>().Unmapped(address);
    return tables().mappings.Erase(address);
  };
  return COHORT_EMULATE(cuMemUnmap, COHORT_BY_NCCL, unmap, address, size);
}

COHORT_HOOK(cuMemSetAccess, 0, CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
            size_t count) {
  if (access == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (tables().mappings.Find(address)) return CUDA_SUCCESS;
  return SetRealAccess(address, size, {access, count});
}

}  // namespace cohort::tools::nvswitch
