#pragma once

#include <cuda.h>

#include <climits>

#include "tools/switch/process.h"

// Starts the definition of a function that replaces the driver's `symbol`, both for those who find
// it by name and for those who ask cuGetProcAddress for CUDA version `since` or later.
#define COHORT_HOOK(symbol, since, ...)                                                          \
  extern "C" CUresult Hook_##symbol(__VA_ARGS__) __asm__(#symbol);                               \
  const bool enrolled_##symbol = Enrol(#symbol, since, reinterpret_cast<void*>(&Hook_##symbol)); \
  extern "C" CUresult Hook_##symbol(__VA_ARGS__)

// Calls the real driver's `symbol`. The arguments must have exactly its parameters' types.
#define COHORT_REAL(symbol, ...)                                         \
  CallReal(                                                              \
      [] {                                                               \
        static void* const in_driver = FindLoaded(kRealDriver, #symbol); \
        return in_driver;                                                \
      }(),                                                               \
      __VA_ARGS__)

// In a hook: the code that called it.
#define COHORT_CALLER __builtin_return_address(0)

namespace cohort::tools::nvswitch {

// For `since`: cuGetProcAddress never gives this hook.
inline constexpr int kByNameOnly = INT_MAX;

bool Enrol(const char* symbol, int since, void* hook);

template <typename... Arguments>
CUresult CallReal(void* function, Arguments... arguments) {
  if (function == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return reinterpret_cast<CUresult (*)(Arguments...)>(function)(arguments...);
}

}  // namespace cohort::tools::nvswitch
