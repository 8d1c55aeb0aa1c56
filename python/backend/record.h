// One call, as PyTorch's flight recorder tells of it.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/util/thread_name.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "interpreter.h"

namespace cohort::pytorch {

struct Shape {
  at::DimVector sizes;
  at::ScalarType type;
};

inline std::vector<Shape> ShapesOf(at::TensorList tensors) {
  std::vector<Shape> shapes;
  for (const at::Tensor& it : tensors)
    shapes.push_back({at::DimVector(it.sizes()), it.scalar_type()});
  return shapes;
}

// An entry of a dump. A batch has one for each part, and one that closes it.
struct Step {
  std::string title;  // After "nccl:".
  std::vector<Shape> inputs = {};
  std::vector<Shape> outputs = {};
};
using Steps = std::vector<Step>;

inline Step InPlace(std::string title, const at::Tensor& tensor) {
  return {std::move(title), ShapesOf(tensor), ShapesOf(tensor)};
}

inline Step TransferStep(cohort_direction direction, const at::Tensor& tensor, int rank, int peer) {
  return InPlace(direction == COHORT_SEND ? c10::str("send ", rank, "->", peer)
                                          : c10::str("recv ", rank, "<-", peer),
                 tensor);
}

// The process group that calls are made on.
struct Source {
  uintptr_t registry = 0;  // Its fault_context.
  std::vector<int> ranks;  // As PyTorch's default group numbers them.
  bool on_gpu = false;
  int64_t id = 0;
  std::string name = {};
  std::string description = {};
};

class Record {
 public:
  struct Place {
    std::shared_ptr<const Source> source;
    // How many of each the group has had, with this call.
    int64_t collectives;
    int64_t transfers;
    int64_t steps;
    bool is_transfer;
    int64_t timeout_ms;
  };

  // It takes the GIL, for the caller's stack.
  Record(Place place, Steps steps) : place(std::move(place)), steps(std::move(steps)) {}

  void Completed() {
    if (Leave(State::kCompleted)) completed_ns_ = Now();
  }

  void Failed() { Leave(State::kFailed); }

  // The call has ended once `stream` has run up to here.
  void Queued(const c10::Stream& stream) {
    if (!end_ || end_->device_index() != stream.device_index()) {
      end_ = std::make_unique<c10::Event>(stream.device_type());
    }
    end_->record(stream);
    State expected = State::kIssued;
    state_.compare_exchange_strong(expected, State::kQueued);
  }

  // Asks the GPU. Only for a dump or a fault, since a query can spoil a graph's capture.
  void Look() {
    try {
      if (state_ == State::kQueued && end_->query()) Completed();
    } catch (const std::exception&) {
      Failed();
    }
  }

  // Nobody else may have `old`.
  void TakeEventOf(Record& old) { end_ = std::move(old.end_); }

  int64_t completed_ns() const { return completed_ns_; }  // When that was seen, or 0.
  bool retired() const { return state_ == State::kFailed || completed_ns_ != 0; }

  const Place place;
  const Steps steps;
  const std::shared_ptr<torch::CapturedTraceback> stack =
      torch::CapturedTraceback::gather(/*python=*/true, /*script=*/true, /*cpp=*/false);
  const ThreadId thread = PyThread_get_thread_ident();
  const std::string thread_name = ThreadName();
  const int64_t created_ns = Now();

 private:
  enum class State { kIssued, kQueued, kCompleted, kFailed };

  static int64_t Now() {
    return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  }

  static const std::string& ThreadName() {
    thread_local const std::string name = c10::getThreadName();
    return name;
  }

  // The first ending stands.
  bool Leave(State ending) {
    State now = state_;
    while (now == State::kIssued || now == State::kQueued) {
      if (state_.compare_exchange_weak(now, ending)) return true;
    }
    return false;
  }

  std::atomic<State> state_ = State::kIssued;
  std::atomic<int64_t> completed_ns_ = 0;
  std::unique_ptr<c10::Event> end_;
};

}  // namespace cohort::pytorch
