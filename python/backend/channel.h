// One Cohort group as PyTorch uses it: streams, work handles and the life of tensors.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/FunctionRef.h>
#include <cohort/c_api.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

namespace cohort::pytorch {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

inline void Check(cohort_error* error) {
  if (error == nullptr) return;
  const std::string message = cohort_error_message(error);
  cohort_error_free(error);
  C10_THROW_ERROR(DistBackendError, message);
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

class Channel {
 public:
  Channel(const cohort_group* group, c10::Device device, bool high_priority)
      : device_(device), high_priority_(high_priority) {
    Check(cohort_group_copy(group, &group_));
  }
  ~Channel() { cohort_group_free(group_); }
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  const cohort_group* group() const { return group_; }
  c10::Device device() const { return device_; }
  bool high_priority() const { return high_priority_; }

  cohort_group_info info() const {
    cohort_group_info info = {};
    info.struct_size = sizeof info;
    Check(cohort_group_get_info(group_, &info));
    return info;
  }

  // For asynchronous calls. It is from PyTorch's pool and not Cohort's own, since the caching
  // allocator may record events on it long after the group has gone.
  c10::Stream stream() {
    std::lock_guard lock(mutex_);
    if (!stream_) {
      stream_ = c10::impl::VirtualGuardImpl(device_.type())
                    .getStreamFromGlobalPool(device_, high_priority_);
    }
    return *stream_;
  }

  // The group is about to be released in good order, which lets queued work finish.
  void ExpectRelease() { expected_ = true; }

  // An abort ends kernels early, so their events fire although the results are wrong.
  void CheckNotAborted() const {
    // An empty batch does nothing but tell whether the group takes work.
    cohort_error* error = cohort_batch(group_, nullptr, 0, nullptr);
    if (error == nullptr) return;
    const std::string cause = cohort_error_message(error);
    cohort_error_free(error);
    TORCH_CHECK_WITH(DistBackendError, expected_,
                     "cohort: this work may have been cut short, so its result cannot be trusted; "
                     "destroy the process groups and make them again. ",
                     cause);
  }

 private:
  cohort_group* group_ = nullptr;
  const c10::Device device_;
  const bool high_priority_;
  std::atomic<bool> expected_ = false;
  std::mutex mutex_;
  std::optional<c10::Stream> stream_;
};

// Sends and receives that run together.
struct Messages {
  void Add(cohort_direction direction, const at::Tensor& tensor, int peer) {
    transfers.push_back({sizeof(cohort_transfer), tensor.data_ptr(), tensor.nbytes(), direction,
                         COHORT_UINT8, peer, 0});
    tensors.push_back(tensor);
  }

  void Run(const Channel& channel, cohort_stream stream) const {
    if (transfers.empty()) return;
    Check(cohort_batch(channel.group(), transfers.data(), transfers.size(), stream));
  }

  std::vector<cohort_transfer> transfers;
  Tensors tensors;
};

// The host backend's calls block, so isend and irecv gather here until one of them is waited for.
class Postponed {
 public:
  explicit Postponed(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  // False if it is too late to join.
  bool Add(cohort_direction direction, const at::Tensor& tensor, int peer) {
    std::lock_guard lock(mutex_);
    if (done_) return false;
    messages_.Add(direction, tensor, peer);
    if (direction == COHORT_SEND) sends_ = true;
    return true;
  }

  void Run() {
    std::lock_guard lock(mutex_);
    if (!std::exchange(done_, true)) {
      sends_ = false;
      try {
        std::exchange(messages_, {}).Run(*channel_, nullptr);
      } catch (const c10::Error&) {
        error_ = std::current_exception();
      }
    }
    if (error_) std::rethrow_exception(error_);
  }

  // A peer may need our message before it comes to the next collective. Receives alone can wait.
  void RunIfSending() {
    if (sends_) Run();
  }

 private:
  const std::shared_ptr<Channel> channel_;
  std::atomic<bool> sends_ = false;
  std::mutex mutex_;
  Messages messages_;
  bool done_ = false;
  std::exception_ptr error_;
};

// Behaves as the NCCL backend's: waiting orders the current stream after the call, and blocks the
// host only if it is given a timeout. Nothing here queries an event unasked, so it can be captured.
class Work : public c10d::Work {
 public:
  Work(c10d::OpType type, Tensors outputs, std::shared_ptr<Postponed> postponed = nullptr)
      : c10d::Work(-1, type), outputs_(std::move(outputs)), postponed_(std::move(postponed)) {}

  // If nobody waited, the allocator must learn that the stream may still be using the tensors.
  ~Work() override {
    try {
      for (const at::Tensor& tensor : held_) {
        c10::impl::VirtualGuardImpl(stream_->device_type())
            .recordDataPtrOnStream(tensor.storage().data_ptr(), *stream_);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // CUDA has failed or gone, and the memory with it.
    }
  }

  // Runs `call` on the channel: on its own stream if `async`, and otherwise on the caller's. `used`
  // are all tensors that the call touches besides `outputs`.
  static c10::intrusive_ptr<Work> Launch(const std::shared_ptr<Channel>& channel, c10d::OpType type,
                                         bool async, Tensors outputs, Tensors used,
                                         c10::function_ref<void(cohort_stream)> call) {
    const c10::NoGradGuard no_grad;
    const c10::Device device = channel->device();
    auto work = c10::make_intrusive<Work>(type, std::move(outputs));
    if (device.is_cpu()) {
      call(nullptr);
      return work;
    }
    const c10::Stream caller = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    const c10::Stream stream = async ? channel->stream() : caller;
    const c10::StreamGuard guard(stream);
    work->channel_ = channel;
    work->stream_ = stream;
    if (async) {
      c10::Event ready(device.type());
      ready.record(caller);
      ready.block(stream);
      work->held_ = std::move(used);
      work->held_.insert(work->held_.end(), work->outputs_.begin(), work->outputs_.end());
    }
    call(CurrentStream(device));
    if (async) {
      work->end_.emplace(device.type());
      work->end_->record(stream);
      work->getFuture();  // Now, before later calls are queued on the stream.
    }
    return work;
  }

  void BlockHostInWait() { blocks_host_ = true; }

  bool isCompleted() override {
    if (postponed_) postponed_->Run();
    if (!end_) return true;
    const c10::DeviceGuard guard(stream_->device());
    const bool done = end_->query();
    channel_->CheckNotAborted();
    return done;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (blocks_host_ || timeout > kNoTimeout) {
      const auto deadline = std::chrono::steady_clock::now() + timeout;
      while (!isCompleted()) {
        TORCH_CHECK_WITH(
            DistBackendError, timeout <= kNoTimeout || std::chrono::steady_clock::now() < deadline,
            "cohort: ", c10d::opTypeToString(opType_), " on group \"", channel_->info().name,
            "\" did not finish in ", timeout.count(), " ms; wait again, or abort the group");
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
    synchronize();
    return true;
  }

  void synchronize() override {
    if (postponed_) postponed_->Run();
    if (end_) {
      const c10::Device device = stream_->device();
      end_->block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
      // The caller's stream now follows the call, so it can reuse their memory.
      Tensors dropped;
      std::lock_guard lock(mutex_);
      dropped.swap(held_);
    }
    c10d::Work::synchronize();
    if (channel_) channel_->CheckNotAborted();
  }

  void blockCurrentStream() override { synchronize(); }

  Tensors result() override { return outputs_; }

  // Complete at once. On a GPU it carries an event, which orders its waiters and callbacks.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (postponed_) postponed_->Run();
    std::lock_guard lock(mutex_);
    if (!future_) {
      std::vector<c10::Device> devices;
      if (stream_) devices.push_back(stream_->device());
      const c10::OptionalStreamGuard guard(stream_);
      future_ = c10::make_intrusive<c10::ivalue::Future>(
          c10::ListType::create(c10::TensorType::get()), std::move(devices));
      future_->markCompleted(c10::IValue(outputs_));
    }
    return future_;
  }

 private:
  const Tensors outputs_;
  const std::shared_ptr<Postponed> postponed_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  // For a GPU.
  std::shared_ptr<Channel> channel_;
  std::optional<c10::Stream> stream_;
  // For an asynchronous call on a GPU.
  std::optional<c10::Event> end_;
  Tensors held_;
  bool blocks_host_ = false;
};

}  // namespace cohort::pytorch
