#include "witness/driver_tap.h"

#include <cupti_callbacks.h>
#include <dlfcn.h>

#include <cstdlib>
#include <mutex>
#include <vector>

// What base/mutex.h gives Clang's thread-safety analysis, without Abseil.
#ifdef __clang__
#define COHORT_LOCKS(attribute) __attribute__((attribute))
#else
#define COHORT_LOCKS(attribute)
#endif

namespace cohort::witness {

class COHORT_LOCKS(capability("mutex")) TapMutex : public std::mutex {};  // NOLINT(annotated)

class COHORT_LOCKS(scoped_lockable) TapLock {
 public:
  explicit TapLock(TapMutex& mutex) COHORT_LOCKS(acquire_capability(mutex)) : lock_(mutex) {}
  ~TapLock() COHORT_LOCKS(release_capability()) = default;

 private:
  std::lock_guard<TapMutex> lock_;
};

namespace {

constexpr int kOpenFlags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;

// Null, with the reason in `problem`, if there is none.
void* OpenCupti(std::string& problem) {
  if (const char* chosen = std::getenv("COHORT_CUPTI"); chosen != nullptr && *chosen != '\0') {
    if (std::string_view(chosen) == "none") {
      problem = "CUPTI is turned off by COHORT_CUPTI=none";
      return nullptr;
    }
    void* library = dlopen(chosen, kOpenFlags);
    if (library == nullptr) problem = std::string("cannot load COHORT_CUPTI: ") + dlerror();
    return library;
  }
  constexpr std::array kNames = {"libcupti.so.13", "libcupti.so.12", "libcupti.so"};
  // A framework's own copy comes first: two in one process would fight over the driver.
  for (const char* name : kNames) {
    if (void* library = dlopen(name, kOpenFlags | RTLD_NOLOAD)) return library;
  }
  const char* home = std::getenv("CUDA_HOME");
  const std::string toolkit = home != nullptr ? home : "/usr/local/cuda";
  for (const std::string& folder :
       {std::string(), toolkit + "/lib64/", toolkit + "/extras/CUPTI/lib64/"}) {
    for (const char* name : kNames) {
      if (void* library = dlopen((folder + name).c_str(), kOpenFlags)) return library;
    }
  }
  problem =
      "cannot find CUPTI (libcupti.so.13 or .12); install it, or set COHORT_CUPTI to its path";
  return nullptr;
}

// Empty if there is a driver that suits this CUPTI. Without one, any call into CUPTI 13.2 overflows
// the stack.
std::string DriverProblem(void* cupti) {
  void* driver = dlopen("libcuda.so.1", kOpenFlags);
  const auto get_version = reinterpret_cast<decltype(&cuDriverGetVersion)>(
      driver != nullptr ? dlsym(driver, "cuDriverGetVersion") : nullptr);
  int version = 0;
  if (get_version == nullptr || get_version(&version) != CUDA_SUCCESS) {
    return "CUPTI has no driver to watch (libcuda.so.1 is missing or a stub); it needs a GPU";
  }
  const int major = dlopen("libcupti.so.13", kOpenFlags | RTLD_NOLOAD) == cupti ? 13 : 12;
  if (version / 1000 >= major) return "";
  return "CUPTI " + std::to_string(major) + " cannot watch a driver for CUDA " +
         std::to_string(version / 1000) +
         "; update the driver, or set COHORT_CUPTI to an older CUPTI";
}

std::string Refusal(const char* function, CUptiResult result) {
  const std::string call = std::string(function) + " gave error " + std::to_string(result);
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    return "CUPTI is taken by a profiler, a debugger or cohort-watch (" + call +
           "); run without that tool";
  }
  return "CUPTI cannot watch the driver (" + call +
         "); it needs a GPU, and a driver at least as new as itself";
}

}  // namespace

// The process's one subscription, held while there is a tap.
class DriverTap::Subscription {
 public:
  // Never destroyed: the driver calls back while the process exits.
  static Subscription& Get() {
    static auto* const subscription = new Subscription;
    return *subscription;
  }

  // The reason if it fails.
  std::string Join(DriverTap* tap, bool injected) {
    const TapLock setup(setup_mutex_);
    if (Unused()) {
      if (std::string problem = Subscribe(injected); !problem.empty()) return problem;
    }
    const TapLock lock(mutex_);
    taps_.push_back(tap);
    return "";
  }

  void Leave(DriverTap* tap) {
    const TapLock setup(setup_mutex_);
    {
      const TapLock lock(mutex_);
      std::erase(taps_, tap);
    }
    if (Unused()) unsubscribe_(subscriber_);
  }

  template <typename Getter>
  auto Read(const DriverTap& tap, Getter getter) {
    const TapLock lock(mutex_);
    return (tap.tally_.*getter)();
  }

 private:
  bool Unused() {
    const TapLock lock(mutex_);
    return taps_.empty();
  }

  std::string Subscribe(bool injected) COHORT_LOCKS(requires_capability(setup_mutex_)) {
    std::string problem;
    void* library = OpenCupti(problem);
    if (library == nullptr) return problem;
#define COHORT_FIND(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
    const auto subscribe = COHORT_FIND(cuptiSubscribe);
    const auto enable = COHORT_FIND(cuptiEnableCallback);
    unsubscribe_ = COHORT_FIND(cuptiUnsubscribe);
#undef COHORT_FIND
    if (subscribe == nullptr || enable == nullptr || unsubscribe_ == nullptr) {
      return "the library loaded as CUPTI lacks its functions; check COHORT_CUPTI";
    }
    if (!injected) problem = DriverProblem(library);
    if (!problem.empty()) return problem;
    CUptiResult result = subscribe(&subscriber_, &Callback, this);
    if (result != CUPTI_SUCCESS) return Refusal("cuptiSubscribe", result);
    for (const uint32_t call : DriverTally::Calls()) {
      result = enable(1, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API, call);
      if (result == CUPTI_SUCCESS) continue;
      unsubscribe_(subscriber_);
      return Refusal("cuptiEnableCallback", result);
    }
    // Without this, memory that ends with its context merely stays counted.
    enable(1, subscriber_, CUPTI_CB_DOMAIN_RESOURCE, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING);
    return "";
  }

  static void CUPTIAPI Callback(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                                const void* data) {
    auto& subscription = *static_cast<Subscription*>(self);
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API) {
      const auto& call = *static_cast<const CUpti_CallbackData*>(data);
      if (call.callbackSite != CUPTI_API_EXIT || call.functionParams == nullptr ||
          call.functionReturnValue == nullptr ||
          *static_cast<const CUresult*>(call.functionReturnValue) != CUDA_SUCCESS) {
        return;
      }
      subscription.Update(
          [&](DriverTally& tally) { tally.Record(id, call.functionParams, call.context); });
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE &&
               id == CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING) {
      const auto& resource = *static_cast<const CUpti_ResourceData*>(data);
      subscription.Update([&](DriverTally& tally) { tally.RecordEnd(resource.context); });
    }
  }

  template <typename Change>
  void Update(const Change& change) {
    const TapLock lock(mutex_);
    for (DriverTap* tap : taps_) {
      const DriverCounts before = tap->tally_.counts();
      change(tap->tally_);
      if (tap->listener_ && tap->tally_.counts() != before) tap->listener_(tap->tally_.counts());
    }
  }

  // Held around calls into CUPTI, which may wait for a callback. Callbacks never take it.
  TapMutex setup_mutex_;
  CUpti_SubscriberHandle subscriber_ COHORT_LOCKS(guarded_by(setup_mutex_)) = nullptr;
  decltype(&cuptiUnsubscribe) unsubscribe_ COHORT_LOCKS(guarded_by(setup_mutex_)) = nullptr;

  TapMutex mutex_ COHORT_LOCKS(acquired_after(setup_mutex_));  // Guards the taps' tallies too.
  std::vector<DriverTap*> taps_ COHORT_LOCKS(guarded_by(mutex_));
};

DriverTap::DriverTap(Listener listener, bool injected) : listener_(std::move(listener)) {
  problem_ = Subscription::Get().Join(this, injected);
}

DriverTap::~DriverTap() {
  if (problem_.empty()) Subscription::Get().Leave(this);
}

DriverCounts DriverTap::counts() const {
  return Subscription::Get().Read(*this, &DriverTally::counts);
}

std::vector<MulticastObject> DriverTap::multicast_objects() const {
  return Subscription::Get().Read(*this, &DriverTally::multicast_objects);
}

}  // namespace cohort::witness
