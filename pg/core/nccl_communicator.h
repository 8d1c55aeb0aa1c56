#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "gpu/capture.h"
#include "gpu/device.h"
#include "gpu/nccl.h"
#include "nvls/capability.h"
#include "pg/core/communicator.h"

namespace cohort::internal {

// What a registry's NCCL communicators have in common.
struct Gpu {
  static constexpr size_t kBarrierWords = 1024;

  static absl::StatusOr<std::shared_ptr<Gpu>> Open(int ordinal, std::vector<Stream> streams);

  // Waits for all work on the caller's streams, or on the whole device if none were named.
  absl::Status Quiesce() const;

  std::shared_ptr<const gpu::Device> device;
  const gpu::Nccl* nccl = nullptr;
  std::vector<Stream> streams;
  std::unique_ptr<gpu::CaptureProbe> captures;
  gpu::DeviceMemory barrier_words;  // What barriers reduce. Freeing memory would wait for the GPU.
  std::atomic<size_t> next_barrier_word = 0;
};

struct NcclSettings {
  bool nonblocking = false;
  bool watch_streams = true;
  bool binds_multicast = false;
  bool deny_nvls = false;
};

// What a failure of NCCL's to bind multicast memory turned out to be, if the status is of one.
std::optional<nvls::BindFailure> BindFailureOf(const absl::Status& status);

absl::Status BarrierInCapture();

class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(CommunicatorSpec spec, std::shared_ptr<Gpu> gpu, NcclSettings settings);

  // An id starts a thread and a socket that end only once all members have used it.
  absl::StatusOr<std::string> MakeId();

  // Makes a call of the caller's choice, in turn with all others, and waits for a nonblocking
  // communicator to finish it. Stale once the communicator has been released.
  absl::Status Call(absl::FunctionRef<absl::Status(const gpu::Nccl&, ncclComm_t)> call);

  absl::Status Suspend();
  absl::Status Resume();
  bool bind_failed() const { return bind_failed_; }
  // Whether NCCL has freed it. One that is borrowed, or whose release failed, is stale but not
  // freed.
  bool freed() const { return freed_; }
  // NCCL makes one multicast object for all of a communicator's windows.
  bool has_window_slot() const { return has_window_slot_; }
  void set_has_window_slot() { has_window_slot_ = true; }

  bool HasUnseenWork() const override;
  int LiveGraphs() const override { return graphs_.live(); }
  absl::Status Check(absl::Time now) override;
  absl::Status Finalize() override;
  absl::Status Release(bool forced) override;
  absl::Status Abort(const Signal& may_free) override;
  std::optional<std::pair<std::string, std::string>> Residue() const override;
  void Describe(Report::Item& item) const override;

 private:
  absl::Status DoCreate(const std::vector<std::string>& ids) override;
  absl::Status DoRun(const Operation& operation) override;
  absl::Status Ready() const override;
  intptr_t native() const override { return reinterpret_cast<intptr_t>(handle()); }
  absl::StatusOr<bool> QueuedWorkDone() override;

  absl::Status FindFault(absl::Time now);
  absl::Status Asleep() const;
  void FailFromCall(const absl::Status& status);
  absl::Status PrepareCapture(const Operation& operation);
  absl::Status Enqueue(const Operation& operation);
  absl::Status EnqueueTransfers(const Operation& operation);
  absl::Status AwaitQueuedWork();
  absl::Status MakeEvents();
  absl::StatusOr<bool> Reached(const gpu::Event& event) const;
  // Waits until a nonblocking communicator has finished the call that gave `status`.
  absl::Status Finished(absl::Status status);
  absl::Status AwaitCall();
  absl::StatusOr<ncclResult_t> AsyncState() const;
  // Says what is behind an error that comes from binding multicast memory.
  absl::Status Diagnosed(const absl::Status& status);
  // From here on the watchdog keeps away.
  void StopChecks();
  void Forget();

  // NCCL writes the handle before it waits for peers, which is what lets Abort stop a creation.
  ncclComm_t handle() const { return std::atomic_ref(handle_).load(); }
  const gpu::Nccl& nccl() const { return nccl_; }

  const gpu::Nccl& nccl_;
  const NcclSettings settings_;
  const std::string log_name_;  // NCCL keeps a pointer to it.
  std::shared_ptr<Gpu> gpu_;    // Null once freed.
  std::byte* const barrier_word_;
  mutable ncclComm_t handle_ = nullptr;
  std::atomic<bool> begun_ = false;
  std::atomic<bool> created_ = false;
  std::atomic<bool> freed_ = false;
  std::atomic<bool> bind_failed_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<uint64_t> sleeping_bytes_ = 0;
  bool finalized_ = false;
  bool has_window_slot_ = false;
  gpu::GraphCounter graphs_;

  // Work on a communicator runs in order, so the last event stands for all of it. There are two so
  // that the watchdog can time one while new work moves the other along.
  std::array<gpu::Event, 2> events_;
  std::atomic<int> current_event_ = 0;
  std::atomic<int64_t> events_recorded_ = 0;
  std::atomic<bool> unwatched_work_ = false;

  std::mutex check_mutex_;  // Guards the rest, and keeps the handle alive for the watchdog.
  bool checkable_ = false;
  int64_t events_timed_ = 0;
  std::optional<absl::Time> timing_since_;
};

}  // namespace cohort::internal
