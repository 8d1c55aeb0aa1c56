// A CUPTI for COHORT_CUPTI. The real one sits inside the driver and cannot see emulated calls, so
// this one subscribes to it and adds them.
#include <cupti_callbacks.h>
#include <dlfcn.h>

#include <mutex>
#include <set>

#include "tools/switch/process.h"
#include "tools/switch/text.h"

namespace cohort::tools::nvswitch {
namespace {

struct Subscriber {
  std::mutex mutex;
  CUpti_CallbackFunc callback = nullptr;
  void* argument = nullptr;
  std::set<CUpti_CallbackId> enabled;
};

void* OpenRealCupti() {
  constexpr int kFlags = RTLD_NOW | RTLD_NODELETE;
  const std::string chosen = Variable(kCuptiVariable);
  if (!chosen.empty()) return dlopen(chosen.c_str(), kFlags);
  const std::string home =
      Variable("CUDA_HOME").empty() ? "/usr/local/cuda" : Variable("CUDA_HOME");
  // A copy that is loaded already comes first, since a process can have only one at work.
  const std::pair<std::string, int> places[] = {
      {"", RTLD_NOLOAD}, {"", 0}, {home + "/lib64/", 0}, {home + "/extras/CUPTI/lib64/", 0}};
  for (const auto& [folder, flag] : places) {
    for (const char* name : {"libcupti.so.13", "libcupti.so.12"}) {
      if (void* const library = dlopen((folder + name).c_str(), kFlags | flag)) return library;
    }
  }
  return nullptr;
}

template <typename... Arguments>
CUptiResult Forward(const char* symbol, Arguments... arguments) {
  static void* const library = OpenRealCupti();
  void* const function = library != nullptr ? dlsym(library, symbol) : nullptr;
  if (function == nullptr) return CUPTI_ERROR_NOT_INITIALIZED;
  return reinterpret_cast<CUptiResult (*)(Arguments...)>(function)(arguments...);
}

void Tell(const char* call, unsigned id, const void* parameters, int result) {
  Subscriber& subscriber = Immortal<Subscriber>();
  std::unique_lock lock(subscriber.mutex);
  if (!subscriber.enabled.contains(id)) return;
  const CUpti_CallbackFunc callback = subscriber.callback;
  void* const argument = subscriber.argument;
  lock.unlock();
  CUpti_CallbackData data = {};
  data.callbackSite = CUPTI_API_EXIT;
  data.functionName = call;
  data.functionParams = parameters;
  data.functionReturnValue = &result;
  callback(argument, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
}

}  // namespace

extern "C" {

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* argument) {
  const CUptiResult result = Forward(__func__, handle, callback, argument);
  if (result != CUPTI_SUCCESS) return result;
  // Null if the process has got round the switch, and then no call is emulated.
  if (void* const listen = FindLoaded("libcuda.so.1", "cohortSwitchListen")) {
    reinterpret_cast<decltype(&cohortSwitchListen)>(listen)(Tell);
  }
  Subscriber& subscriber = Immortal<Subscriber>();
  const std::lock_guard lock(subscriber.mutex);
  subscriber.callback = callback;
  subscriber.argument = argument;
  return result;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  const CUptiResult result = Forward(__func__, enable, handle, domain, id);
  if (result != CUPTI_SUCCESS || domain != CUPTI_CB_DOMAIN_DRIVER_API) return result;
  Subscriber& subscriber = Immortal<Subscriber>();
  const std::lock_guard lock(subscriber.mutex);
  subscriber.enabled.erase(id);
  if (enable != 0) subscriber.enabled.insert(id);
  return result;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  const CUptiResult result = Forward(__func__, handle);
  Subscriber& subscriber = Immortal<Subscriber>();
  const std::lock_guard lock(subscriber.mutex);
  if (result == CUPTI_SUCCESS) subscriber.enabled.clear();
  return result;
}

}  // extern "C"
}  // namespace cohort::tools::nvswitch
