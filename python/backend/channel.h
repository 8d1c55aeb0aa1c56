// One Cohort group as PyTorch uses it: its stream, its callers and its faults.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <cohort/c_api.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "alarm.h"
#include "owner.h"

namespace cohort::pytorch {

inline std::string TakeMessage(cohort_error* error) {
  std::string message = cohort_error_message(error);
  cohort_error_free(error);
  return message;
}

inline void Check(cohort_error* error) {
  if (error != nullptr) C10_THROW_ERROR(DistBackendError, TakeMessage(error));
}

// The cudaStream_t that is current. PyTorch's stable C interface gives it without CUDA's headers.
inline cohort_stream CurrentStream(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<int32_t (*)(int32_t, void**)>(
        dlsym(library != nullptr ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  TORCH_CHECK(get != nullptr && get(device.index(), &stream) == 0,
              "cohort: this PyTorch does not tell its current CUDA stream");
  return static_cast<cohort_stream>(stream);
}

// Also true if the driver cannot tell. The default stream is never captured.
inline bool MayBeCapturing(cohort_stream stream) {
  if (stream == nullptr) return false;
  static const auto ask = reinterpret_cast<int (*)(cohort_stream, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  int status = 0;
  return ask == nullptr || ask(stream, &status) != 0 || status != 0;
}

class Channel {
 public:
  struct Settings {
    c10::Device device;
    bool high_priority;
    bool any_thread;  // False if MPI's thread level keeps calls on their caller's thread.
  };

  // NCCL connects when a call first needs an algorithm or a peer, and waits for the peers then.
  enum class Call { kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast, kSend, kBarrier };
  using Needs = uint64_t;  // A bit for each class of size, or for each peer and direction.

  static Needs OfSize(size_t bytes) {
    return Needs{1} << (bytes == 0 ? 0 : 63 - __builtin_clzll(bytes));
  }
  static Needs OfPeer(int peer, cohort_direction direction) {
    return Needs{1} << ((2 * peer + direction) % 64);
  }

  enum class State { kIdle, kBusy, kFailed };

  Channel(const cohort_group* group, Settings settings, std::weak_ptr<Owner> owner)
      : settings_(settings), owner_(std::move(owner)) {
    Check(cohort_group_copy(group, &group_));
    info_.struct_size = sizeof info_;
    Check(cohort_group_get_info(group_, &info_));
    callers_.group = group_;
    Alarm::Get().Add(callers_);
  }
  ~Channel() {
    Alarm::Get().Remove(callers_);
    cohort_group_free(group_);
  }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  const cohort_group* group() const { return group_; }
  const Settings& settings() const { return settings_; }
  c10::Device device() const { return settings_.device; }
  const cohort_group_info& info() const { return info_; }  // As it was at the start.

  // For asynchronous calls. It is from PyTorch's pool and not Cohort's own, since the caching
  // allocator may record events on it long after the group has gone.
  c10::Stream stream() {
    const std::lock_guard lock(mutex_);
    if (!stream_) {
      stream_ = c10::impl::VirtualGuardImpl(device().type())
                    .getStreamFromGlobalPool(device(), settings_.high_priority);
    }
    return *stream_;
  }

  // Makes one call of the C API on the group, and throws its error.
  void Run(Call kind, Needs needs, c10::function_ref<cohort_error*(const cohort_group*)> call) {
    const auto inside = Enter();
    NoteCaller(1);
    std::atomic<Needs>& connected = connected_[static_cast<int>(kind)];
    const bool waits = device().is_cpu() || kind == Call::kBarrier || (needs & ~connected) != 0;
    const auto on_group = [&] { return call(group_); };
    cohort_error* error = waits && info_.size > 1 && settings_.any_thread
                              ? Interruptibly(on_group, [&] { Interrupt(); })
                              : on_group();
    if (error != nullptr) Fail(TakeMessage(error));
    if (waits) connected |= needs;
  }

  // This thread, which is inside so many calls, will rely on the group's work. It must hear if
  // that is cut short.
  void NoteCaller(int own_calls = 0) {
    if (device().is_cpu() || callers_.latest == PyThread_get_thread_ident()) return;
    Alarm::Get().Note(callers_, inside_ == own_calls && state() == State::kIdle);
  }

  // Counts this thread as blocked in the group while the result lives.
  auto Enter() -> c10::scope_exit<std::function<void()>> {
    ++inside_;
    return c10::scope_exit<std::function<void()>>([this] { --inside_; });
  }

  // Whether a call is blocked in the group, or another thread's work is unfinished. Needs the GIL.
  bool Blocks() const {
    return inside_ > 0 || (state() == State::kBusy &&
                           Alarm::Get().HasOtherThan(callers_, PyThread_get_thread_ident()));
  }

  State state() const {
    bool finished = false;
    cohort_error* error = cohort_group_finished(group_, &finished);
    if (error == nullptr) return finished ? State::kIdle : State::kBusy;
    cohort_error_free(error);
    return State::kFailed;
  }

  // The group is about to be released in good order, which lets queued work finish.
  void ExpectRelease() { expected_ = true; }

  // Why results cannot be trusted, or COHORT_OK. An abort ends kernels early, so their events fire
  // although the results are wrong.
  cohort_code fault() const {
    if (const cohort_code code = callers_.cut_short_by; code != COHORT_OK || expected_) return code;
    cohort_error* error = Refusal();
    const cohort_code code = cohort_error_code(error);
    cohort_error_free(error);
    return code;
  }

  // Whether the fault is only that a teardown has begun, which has yet to tell why.
  bool AwaitsCause() const {
    cohort_group_info now = info_;
    Check(cohort_group_get_info(group_, &now));
    return callers_.cut_short_by == COHORT_OK && !now.stale;
  }

  void CheckNotAborted() const {
    if (fault() == COHORT_OK) return;
    Fail(
        "cohort: this work may have been cut short, so its result cannot be trusted; destroy the "
        "process groups and make them again. " +
        TakeMessage(Refusal()));
  }

 private:
  // An empty batch does nothing but tell whether the group takes work.
  cohort_error* Refusal() const { return cohort_batch(group_, nullptr, 0, nullptr); }

  void Interrupt() const {
    if (const auto owner = owner_.lock()) owner->Call("interrupt");
  }

  [[noreturn]] void Fail(std::string message) const {
    if (state() == State::kFailed && (!expected_ || callers_.cut_short_by != COHORT_OK)) {
      const py::gil_scoped_acquire gil;
      Alarm::Get().Excuse();
      if (const auto owner = owner_.lock()) message = owner->Call<std::string>("explain", message);
    }
    C10_THROW_ERROR(DistBackendError, message);
  }

  cohort_group* group_ = nullptr;
  cohort_group_info info_ = {};
  const Settings settings_;
  const std::weak_ptr<Owner> owner_;
  Callers callers_;
  std::atomic<int> inside_ = 0;
  std::array<std::atomic<Needs>, static_cast<int>(Call::kBarrier) + 1> connected_ = {};
  std::atomic<bool> expected_ = false;
  std::mutex mutex_;
  std::optional<c10::Stream> stream_;
};

}  // namespace cohort::pytorch
