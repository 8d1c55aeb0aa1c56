// Sends and receives that run together.
#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "channel.h"
#include "operands.h"
#include "record.h"

namespace cohort::pytorch {

struct Messages {
  explicit Messages(c10::Device device) : operands(device) {}

  void Add(cohort_direction direction, const at::Tensor& tensor, int peer) {
    const at::Tensor plain =
        direction == COHORT_SEND ? operands.Read(tensor) : operands.Write(tensor);
    transfers.push_back({sizeof(cohort_transfer), plain.data_ptr(), plain.nbytes(), direction,
                         COHORT_UINT8, peer, 0});
    needs |= Channel::OfPeer(peer, direction);
  }

  void Run(Channel& channel, cohort_stream stream) const {
    if (transfers.empty()) return;
    channel.Run(Channel::Call::kSend, needs, [&](const cohort_group* group) {
      return cohort_batch(group, transfers.data(), transfers.size(), stream);
    });
  }

  std::vector<cohort_transfer> transfers;
  Channel::Needs needs = 0;
  Operands operands;
};

// The host backend's calls block, so isend and irecv gather here until one of them is waited for.
class Postponed {
 public:
  explicit Postponed(std::shared_ptr<Channel> channel)
      : channel_(std::move(channel)), messages_(channel_->device()) {}

  // False if it is too late to join. `record` may be null.
  bool Add(cohort_direction direction, const at::Tensor& tensor, int peer,
           const std::shared_ptr<Record>& record) {
    const std::lock_guard lock(mutex_);
    if (done_) return false;
    try {
      messages_.Add(direction, tensor, peer);
    } catch (...) {
      if (record) record->Failed();
      throw;
    }
    if (record) records_.push_back(record);
    if (direction == COHORT_SEND) sends_ = true;
    return true;
  }

  void Run() {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(done_, true)) {
      sends_ = false;
      const Messages messages = std::exchange(messages_, Messages(channel_->device()));
      try {
        messages.Run(*channel_, nullptr);
        messages.operands.CopyBack();
        arrived_ = true;
      } catch (const c10::Error&) {
        error_ = std::current_exception();
      }
      for (const auto& record : std::exchange(records_, {})) {
        arrived_ ? record->Completed() : record->Failed();
      }
    }
    if (error_) std::rethrow_exception(error_);
    TORCH_CHECK_WITH(DistBackendError, arrived_, "cohort: a signal interrupted this transfer");
  }

  // A peer may need our message before it comes to the next collective. Receives alone can wait.
  void RunIfSending() {
    if (sends_) Run();
  }

 private:
  const std::shared_ptr<Channel> channel_;
  std::atomic<bool> sends_ = false;
  std::recursive_mutex mutex_;  // A signal handler may run while it is held.
  Messages messages_;
  std::vector<std::shared_ptr<Record>> records_;
  bool done_ = false;
  bool arrived_ = false;
  std::exception_ptr error_;
};

}  // namespace cohort::pytorch
