// cuGetProcAddress, through which the CUDA runtime and NCCL find every other function.
#include <string_view>
#include <vector>

#include "tools/switch/driver/hook.h"

namespace cohort::tools::nvswitch {
namespace {

struct Hook {
  std::string_view name;  // Without a suffix such as _v2.
  int since;
  bool per_thread;  // For the per-thread default stream.
  void* function;
};

// From this version on, the binds take other parameters.
constexpr int kBindsChange = 13010;

CUresult RefuseUnknownCall() {
  Refuse("the program called a launch or multicast function that is newer than the switch");
  return CUDA_ERROR_NOT_SUPPORTED;
}

void* Replacement(std::string_view name, int version, cuuint64_t flags) {
  void* const unknown = reinterpret_cast<void*>(&RefuseUnknownCall);
  if (name.starts_with("cuMulticastBind") && version >= kBindsChange) return unknown;
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const Hook* best = nullptr;
  for (const Hook& hook : Immortal<std::vector<Hook>>()) {
    if (hook.name != name || hook.since > version || (hook.per_thread && !per_thread)) continue;
    if (best == nullptr ||
        std::pair(hook.per_thread, hook.since) > std::pair(best->per_thread, best->since)) {
      best = &hook;
    }
  }
  if (best != nullptr) return best->function;
  const bool launches = name.starts_with("cuLaunch") && !name.starts_with("cuLaunchHostFunc");
  return launches || name.starts_with("cuMulticast") ? unknown : nullptr;
}

CUresult Replace(CUresult found, const char* name, void** function, int version, cuuint64_t flags) {
  if (found != CUDA_SUCCESS || *function == nullptr) return found;
  if (void* const replacement = Replacement(name, version, flags)) *function = replacement;
  return found;
}

}  // namespace

bool Enrol(const char* symbol, int since, void* hook) {
  const std::string_view text = symbol;
  Immortal<std::vector<Hook>>().push_back(
      {text.substr(0, text.find('_')), since, text.ends_with("_ptsz"), hook});
  return true;
}

COHORT_HOOK(cuGetProcAddress, 0, const char* name, void** function, int version, cuuint64_t flags) {
  const CUresult found = COHORT_REAL(cuGetProcAddress, name, function, version, flags);
  return Replace(found, name, function, version, flags);
}

COHORT_HOOK(cuGetProcAddress_v2, 12000, const char* name, void** function, int version,
            cuuint64_t flags, CUdriverProcAddressQueryResult* status) {
  const CUresult found = COHORT_REAL(cuGetProcAddress_v2, name, function, version, flags, status);
  return Replace(found, name, function, version, flags);
}

COHORT_HOOK(cuMulticastBindMem_v2, kByNameOnly) { return RefuseUnknownCall(); }
COHORT_HOOK(cuMulticastBindAddr_v2, kByNameOnly) { return RefuseUnknownCall(); }

}  // namespace cohort::tools::nvswitch
