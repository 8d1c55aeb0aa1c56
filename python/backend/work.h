// The handle on one call: its streams, its futures and the life of its tensors.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "messages.h"
#include "poller.h"

namespace cohort::pytorch {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Behaves as the NCCL backend's: waiting orders the current stream after the call, and blocks the
// host only if it is given a timeout. Nothing here queries an event unasked, so it can be captured.
class Work : public c10d::Work {
 public:
  using Future = c10::ivalue::Future;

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

  // Runs `call` on the channel: on its own stream if `async`, and otherwise on the caller's.
  static c10::intrusive_ptr<Work> Launch(const std::shared_ptr<Channel>& channel, c10d::OpType type,
                                         bool async, const Operands& operands,
                                         c10::function_ref<void(cohort_stream)> call) {
    const c10::NoGradGuard no_grad;
    const c10::Device device = channel->device();
    auto work = c10::make_intrusive<Work>(
        type, type == c10d::OpType::SEND ? operands.inputs() : operands.outputs());
    if (device.is_cpu()) {
      call(nullptr);
      operands.CopyBack();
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
      work->held_ = operands.All();
    }
    call(CurrentStream(device));
    operands.CopyBack();
    if (async) {
      work->end_.emplace(device.type());
      work->end_->record(stream);
      work->getFuture();  // Now, before later calls are queued on the stream.
    }
    return work;
  }

  const std::optional<c10::Stream>& stream() const { return stream_; }  // None on the CPU.

  void BlockHostInWait() { blocks_host_ = true; }

  bool isCompleted() override {
    if (postponed_) postponed_->Run();
    if (!end_) return true;
    const bool done = Reached(*end_);
    channel_->CheckNotAborted();
    return done;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (end_ && (blocks_host_ || timeout > kNoTimeout)) BlockHost(timeout);
    synchronize();
    return true;
  }

  void synchronize() override {
    if (postponed_) postponed_->Run();
    if (end_) {
      const c10::Device device = stream_->device();
      channel_->NoteCaller();
      end_->block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
      // The caller's stream now follows the call, so it can reuse their memory.
      Tensors dropped;
      const std::lock_guard lock(mutex_);
      dropped.swap(held_);
    }
    c10d::Work::synchronize();
    if (channel_) channel_->CheckNotAborted();
  }

  void blockCurrentStream() override { synchronize(); }

  Tensors result() override { return outputs_; }

  // Complete at once. On a GPU it carries an event, which orders its waiters and callbacks.
  c10::intrusive_ptr<Future> getFuture() override {
    if (postponed_) postponed_->Run();
    if (channel_) channel_->NoteCaller();
    const std::lock_guard lock(mutex_);
    if (!future_) {
      std::vector<c10::Device> devices;
      if (stream_) devices.push_back(stream_->device());
      const c10::OptionalStreamGuard guard(stream_);
      future_ = c10::make_intrusive<Future>(c10::ListType::create(c10::TensorType::get()),
                                            std::move(devices));
      future_->markCompleted(c10::IValue(outputs_));
    }
    return future_;
  }

  // Gives a c10d::WorkResult once the call has ended.
  c10::intrusive_ptr<Future> getFutureResult() override {
    if (postponed_) postponed_->Run();
    auto future = c10::make_intrusive<Future>(c10::AnyEnumType::get());
    const auto settled = [self = c10::intrusive_ptr<Work>::reclaim_copy(this), future,
                          now = end_ ? nullptr : RecordNow()] {
      const std::optional<c10d::WorkResult> result = self->Outcome(now.get());
      if (result) future->markCompleted(static_cast<int64_t>(*result));
      return result.has_value();
    };
    if (!settled()) Poller::Get().Add(settled);
    return future;
  }

 private:
  bool Reached(const c10::Event& event) const {
    const c10::DeviceGuard guard(stream_->device());
    return event.query();
  }

  void BlockHost(std::chrono::milliseconds timeout) {
    using Clock = std::chrono::steady_clock;
    const auto inside = channel_->Enter();
    const Clock::time_point began = Clock::now();
    for (Clock::time_point served = began; !isCompleted();) {
      const Clock::time_point now = Clock::now();
      TORCH_CHECK_WITH(DistBackendError, timeout <= kNoTimeout || now - began < timeout,
                       "cohort: ", c10d::opTypeToString(opType_), " on group \"",
                       channel_->info().name, "\" did not finish in ", timeout.count(),
                       " ms; wait again, or abort the group");
      if (now - served > kSignalPeriod) {
        RunSignalHandlers();
        served = now;
      }
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  // A synchronous call on a GPU has no event of its own.
  std::shared_ptr<c10::Event> RecordNow() const {
    if (!stream_) return nullptr;
    auto event = std::make_shared<c10::Event>(stream_->device_type());
    event->record(*stream_);
    return event;
  }

  std::optional<c10d::WorkResult> Outcome(const c10::Event* instead_of_end) const {
    if (!channel_) return c10d::WorkResult::SUCCESS;
    bool done = false;
    try {
      done = Reached(instead_of_end != nullptr ? *instead_of_end : *end_);
    } catch (const std::exception&) {
      return c10d::WorkResult::UNKNOWN;
    }
    const cohort_code fault = channel_->fault();
    if (fault == COHORT_DEADLINE_EXCEEDED) return c10d::WorkResult::TIMEOUT;
    if (fault != COHORT_OK && channel_->AwaitsCause()) return std::nullopt;
    if (fault != COHORT_OK) return c10d::WorkResult::COMM_ERROR;
    return done ? std::optional(c10d::WorkResult::SUCCESS) : std::nullopt;
  }

  const Tensors outputs_;
  const std::shared_ptr<Postponed> postponed_;
  c10::intrusive_ptr<Future> future_;
  // For a GPU.
  std::shared_ptr<Channel> channel_;
  std::optional<c10::Stream> stream_;
  // For an asynchronous call on a GPU.
  std::optional<c10::Event> end_;
  Tensors held_;
  bool blocks_host_ = false;
};

}  // namespace cohort::pytorch
