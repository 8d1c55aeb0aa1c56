// The stand-in CUPTI: one subscriber to the driver's memory and multicast calls.
#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>

#include <bitset>
#include <mutex>

#include "tests/sim/driver.h"
#include "tests/sim/process.h"

namespace cohort::test::model {
namespace {

struct Subscriber {
  std::mutex mutex;
  CUpti_SubscriberHandle handle = nullptr;
  CUpti_CallbackFunc callback = nullptr;
  void* argument = nullptr;
  std::bitset<CUPTI_DRIVER_TRACE_CBID_SIZE> enabled;
};

Subscriber& subscriber() { return Immortal<Subscriber>(); }

void Notify(const char* symbol, uint32_t id, const void* parameters, const CUresult* result,
            CUcontext context, uint64_t* correlation) {
  std::unique_lock lock(subscriber().mutex);
  if (!subscriber().enabled[id]) return;
  const CUpti_CallbackFunc callback = subscriber().callback;
  void* const argument = subscriber().argument;
  lock.unlock();
  CUpti_CallbackData data = {};
  data.callbackSite = result ? CUPTI_API_EXIT : CUPTI_API_ENTER;
  data.functionName = symbol;
  data.functionParams = parameters;
  data.functionReturnValue = const_cast<CUresult*>(result);
  data.context = context;
  data.correlationData = correlation;
  callback(argument, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
}

CUptiResult Enable(bool enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain,
                   size_t first, size_t end) {
  const std::lock_guard lock(subscriber().mutex);
  if (handle == nullptr || handle != subscriber().handle) return CUPTI_ERROR_INVALID_PARAMETER;
  if (Setting("SIM_CUPTI_REFUSES", 0) != 0) return CUPTI_ERROR_INVALID_PARAMETER;
  if (domain != CUPTI_CB_DOMAIN_DRIVER_API) return CUPTI_SUCCESS;
  if (end > subscriber().enabled.size()) return CUPTI_ERROR_INVALID_PARAMETER;
  for (size_t id = first; id < end; ++id) subscriber().enabled[id] = enable;
  return CUPTI_SUCCESS;
}

}  // namespace

extern "C" {

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback,
                           void* argument) {
  const std::lock_guard lock(subscriber().mutex);
  if (subscriber().handle != nullptr || Setting("SIM_CUPTI_TAKEN", 0) != 0) {
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  }
  *handle = subscriber().handle = NewHandle<CUpti_SubscriberHandle>();
  subscriber().callback = callback;
  subscriber().argument = argument;
  SetTracer(Notify);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  const std::lock_guard lock(subscriber().mutex);
  if (handle == nullptr || handle != subscriber().handle) return CUPTI_ERROR_INVALID_PARAMETER;
  subscriber().handle = nullptr;
  subscriber().enabled.reset();
  SetTracer(nullptr);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  return Enable(enable, handle, domain, id, size_t{id} + 1);
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain) {
  return Enable(enable, handle, domain, 0, CUPTI_DRIVER_TRACE_CBID_SIZE);
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  *text = result == CUPTI_SUCCESS                   ? "CUPTI_SUCCESS"
          : result == CUPTI_ERROR_INVALID_PARAMETER ? "CUPTI_ERROR_INVALID_PARAMETER"
          : result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED
              ? "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"
              : nullptr;
  return *text ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

}  // extern "C"
}  // namespace cohort::test::model
