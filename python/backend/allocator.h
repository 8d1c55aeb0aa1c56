// NCCL's allocator in the form that PyTorch's pluggable one takes, for pools that get registered.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>

#include <cstddef>

namespace cohort::pytorch {

// From the NCCL that the registry has loaded.
template <typename Function>
Function* NcclFunction(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library == nullptr ? nullptr : dlsym(library, name);
  TORCH_CHECK(function != nullptr, "cohort: NCCL is not loaded, so there is no ", name);
  return reinterpret_cast<Function*>(function);
}

// Null is out of memory.
inline void* AllocateWithNccl(size_t bytes, int device, void* /*stream*/) {
  const c10::DeviceGuard guard(c10::Device(c10::kCUDA, device));
  void* memory = nullptr;
  return NcclFunction<int(void**, size_t)>("ncclMemAlloc")(&memory, bytes) == 0 ? memory : nullptr;
}

inline void FreeWithNccl(void* memory, size_t /*bytes*/, int device, void* /*stream*/) {
  const c10::DeviceGuard guard(c10::Device(c10::kCUDA, device));
  NcclFunction<int(void*)>("ncclMemFree")(memory);
}

}  // namespace cohort::pytorch
