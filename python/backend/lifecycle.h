// The half of the backend that makes, times and ends a process group. backend.h has its
// collectives.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "profile.h"
#include "recorder.h"

namespace cohort::pytorch {

class Lifecycle : public c10d::Backend {
 public:
  Lifecycle(std::shared_ptr<Channel> channel, std::shared_ptr<Owner> owner, Source source)
      : c10d::Backend(channel->info().rank, channel->info().size),
        channel_(std::move(channel)),
        source_(std::make_shared<Source>(std::move(source))),
        owner_(std::move(owner)) {}

  const std::string getBackendName() const override { return "cohort"; }
  bool supportsSplitting() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName());
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    LiveOwner()->Call("set_timeout", Seconds(timeout));
  }

  // Lengthens the timeout until work that is queued from now on has finished.
  // NOLINTNEXTLINE(modernize-use-override): older versions of PyTorch lack it.
  virtual void addEphemeralTimeout(const std::chrono::milliseconds& timeout) {
    const auto owner = FindOwner();
    if (owner == nullptr) return;
    owner->Call("extend_timeout", Seconds(timeout));
    extension_ = Extension::kUnused;
  }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) return nullptr;
    return LiveOwner()->Call<c10::intrusive_ptr<c10d::Backend>>("split", ranks,
                                                                Seconds(options->timeout));
  }

  void eagerConnectSingleDevice(at::Device device) override {
    CheckDevice(device, channel_->device());
    LiveOwner()->Call("connect");
  }

  void shutdown() override {
    if (const auto owner = FindOwner()) owner->Call("shutdown");
  }

  void abort() override {
    if (const auto owner = FindOwner()) owner->Call("abort");
  }

  // The owner is about to release the groups, in good order or not.
  void Close(bool orderly) {
    std::shared_ptr<Owner> owner;  // Goes after the lock, as it needs the GIL.
    {
      const std::lock_guard lock(mutex_);
      owner.swap(owner_);
    }
    if (!orderly) return;
    SendPostponed();
    for (const auto& channel : Channels()) channel->ExpectRelease();
  }

  // For the flight recorder. The owner is what enforces it.
  void NoteTimeout(double seconds) {
    timeout_ms_ = static_cast<int64_t>(std::min(seconds * 1e3, 1e18));
  }

  // See Channel for these two.
  void NoteCaller() { channel_->NoteCaller(); }
  bool Blocks() {
    const auto channels = Channels();
    return std::any_of(channels.begin(), channels.end(), [](auto& it) { return it->Blocks(); });
  }

 protected:
  const std::shared_ptr<Channel>& channel() const { return channel_; }

  // As with the NCCL backend, each pair has a communicator and a stream of its own. So a message
  // waits neither for other members nor behind one that is stuck on another peer.
  std::shared_ptr<Channel> PairWith(int peer) {
    std::unique_lock lock(mutex_);
    if (pairs_.count(peer) == 0) {
      lock.unlock();
      const auto owner = LiveOwner();
      auto pair = std::make_shared<Channel>(
          reinterpret_cast<const cohort_group*>(owner->Call<uintptr_t>("pair", peer)),
          channel_->settings(), owner);
      lock.lock();
      pairs_.emplace(peer, std::move(pair));
    }
    return pairs_.at(peer);
  }

  std::shared_ptr<Postponed> Postpone(cohort_direction direction, const at::Tensor& tensor,
                                      int peer) {
    const auto record =
        Note(/*transfer=*/true, ++transfers_, {TransferStep(direction, tensor, rank_, peer)});
    const std::lock_guard lock(mutex_);
    while (!postponed_ || !postponed_->Add(direction, tensor, peer, record)) {
      postponed_ = std::make_shared<Postponed>(channel_);
    }
    return postponed_;
  }

  // Runs one of PyTorch's calls: on the group's own channel, or on that of the pair with `peer`.
  c10::intrusive_ptr<Work> Launch(Description description, const Operands& operands,
                                  c10::function_ref<void(cohort_stream)> call,
                                  std::optional<int> peer = {}) {
    SendPostponed();
    if (extension_ != Extension::kNone) AdvanceExtension();
    const c10d::OpType type = description.kind.type;
    const bool transfer = c10d::isP2POp(type) || type == c10d::OpType::COALESCED;
    const int64_t number = ++(transfer ? transfers_ : collectives_);
    if (!description.steps && Recorder::Get().enabled()) {
      description.steps.emplace().push_back(
          {description.kind.title, ShapesOf(operands.inputs()), ShapesOf(operands.outputs())});
    }
    // First, since making the communicator may be what never ends.
    const auto record = Note(transfer, number, std::move(description.steps).value_or(Steps()));
    c10::intrusive_ptr<Work> work;
    const auto run = [&] {
      work =
          Work::Launch(peer ? PairWith(*peer) : channel_, type, description.async, operands, call);
    };
    try {
      if (at::hasCallbacks()) {
        Profiled(description, operands, *channel_, {pg_uid_, pg_desc_}, {number, transfer}, run);
      } else {
        run();
      }
    } catch (...) {
      if (record) record->Failed();
      throw;
    }
    if (record) work->stream() ? record->Queued(*work->stream()) : record->Completed();
    return work;
  }

 private:
  enum class Extension { kNone, kUnused, kUsed };

  static double Seconds(std::chrono::milliseconds time) { return time.count() / 1e3; }

  // Null if the call is not recorded. As by the NCCL backend, one that is being captured is not.
  std::shared_ptr<Record> Note(bool transfer, int64_t number, Steps steps) {
    Recorder& recorder = Recorder::Get();
    if (steps.empty() || !recorder.enabled()) return nullptr;
    if (MayBeCapturing(CurrentStream(channel_->device()))) return nullptr;
    // PyTorch names a backend after it has made it.
    std::call_once(named_, [&] {
      source_->name = pg_uid_;
      source_->description = pg_desc_;
    });
    const Record::Place place = {source_,
                                 transfer ? collectives_.load() : number,
                                 transfer ? number : transfers_.load(),
                                 steps_ += static_cast<int64_t>(steps.size()),
                                 transfer,
                                 timeout_ms_};
    auto record = std::make_shared<Record>(place, std::move(steps));
    recorder.Add(record);
    return record;
  }

  std::shared_ptr<Owner> FindOwner() {
    const std::lock_guard lock(mutex_);
    return owner_;
  }

  std::shared_ptr<Owner> LiveOwner() {
    auto owner = FindOwner();
    TORCH_CHECK_WITH(DistBackendError, owner, "cohort: this process group has been destroyed");
    return owner;
  }

  std::vector<std::shared_ptr<Channel>> Channels() {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Channel>> all = {channel_};
    for (const auto& [peer, pair] : pairs_) all.push_back(pair);
    return all;
  }

  void SendPostponed() {
    if (!channel_->device().is_cpu()) return;
    std::unique_lock lock(mutex_);
    const std::shared_ptr<Postponed> postponed = postponed_;
    lock.unlock();
    if (postponed) postponed->RunIfSending();
  }

  void AdvanceExtension() {
    if (extension_.exchange(Extension::kUsed) == Extension::kUnused) return;
    for (const auto& channel : Channels()) {
      if (channel->state() != Channel::State::kIdle) return;
    }
    extension_ = Extension::kNone;
    LiveOwner()->Call("end_extension");
  }

  const std::shared_ptr<Channel> channel_;
  const std::shared_ptr<Source> source_;
  std::once_flag named_;
  std::atomic<int64_t> timeout_ms_ = 0;
  std::atomic<int64_t> steps_ = 0;
  std::atomic<int64_t> collectives_ = 0;
  std::atomic<int64_t> transfers_ = 0;
  std::atomic<Extension> extension_ = Extension::kNone;
  std::mutex mutex_;
  std::shared_ptr<Owner> owner_;  // Null once closed.
  std::map<int, std::shared_ptr<Channel>> pairs_;
  std::shared_ptr<Postponed> postponed_;
};

}  // namespace cohort::pytorch
