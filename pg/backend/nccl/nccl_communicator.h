#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "absl/functional/function_ref.h"
#include "gpu/nccl_device.h"
#include "nvls/capability.h"
#include "nvls/rehearsal.h"
#include "nvls/slot_holder.h"
#include "pg/backend/backend.h"

namespace cohort::internal {

struct NcclSettings {
  bool nonblocking = false;
  bool watch_streams = true;
  bool connects_in_init = false;  // NCCL then binds its data buffer there too.
  // Why a buffer is not to be registered, or empty. That is only a hint to NCCL.
  std::string_view declines_buffers = {};
  MulticastPlan multicast = {};
  nvls::Rehearsal::Settings rehearsal = {};
};

absl::Status BarrierInCapture();

// Its life is in nccl_communicator.cc, its collectives are in nccl_collectives.cc, and its buffers
// and windows in nccl_registration.cc.
class NcclCommunicator : public Communicator, public nvls::SlotHolder {
 public:
  NcclCommunicator(CommunicatorSpec spec, std::shared_ptr<gpu::NcclDevice> gpu,
                   NcclSettings settings, std::unique_ptr<nvls::Account> account,
                   std::shared_ptr<NcclCommunicator> parent);

  absl::StatusOr<std::string> MakeId() override;
  const Communicator* parent() const override { return parent_.get(); }
  absl::Status Connect(const std::function<void(Leftover)>& report) override;
  std::shared_ptr<Registration> NewRegistration(Registration::Kind kind, void* buffer, size_t bytes,
                                                const Site& site) override;
  absl::Status Suspend() override;
  absl::Status Resume() override;

  bool HasUnfinishedWork() const override;
  bool HasUnseenWork() const override;
  bool ever_captured() const override { return graphs_.ever(); }
  bool Blocked() const override { return graphs_.live() > 0; }
  absl::Status Check(Instant now) override;

  bool needs_finalize() const override { return true; }
  absl::Status Finalize() override;
  absl::Status Release(bool forced) override;
  absl::Status Abort(const Signal& may_free) override;
  std::optional<Leftover> Residue() const override;
  std::string WhyStuck() const override;
  void Describe(Report::Item& item) const override;
  nvls::SlotHolder* slot_holder() override { return this; }

 private:
  class NcclRegistration;

#define COHORT_IN_CALL ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_)
  absl::Status DoCreate(const std::vector<std::string>& ids) override COHORT_IN_CALL;
  absl::Status Adopt();
  absl::Status DoRun(const Operation& operation) override COHORT_IN_CALL;
  absl::Status Ready() const override COHORT_IN_CALL;
  intptr_t DoExpose() override COHORT_IN_CALL;
  absl::StatusOr<bool> QueuedWorkDone() override COHORT_IN_CALL;

  absl::Status PrepareCapture(const Operation& operation) COHORT_IN_CALL;
  absl::Status EnqueueRehearsed(const Operation& operation, bool capturing) COHORT_IN_CALL;
  absl::Status Enqueue(const Operation& operation) COHORT_IN_CALL;
  absl::Status Enqueue(const Operation& operation, ncclRedOp_t op) COHORT_IN_CALL;
  absl::Status EnqueueScaled(const Operation& operation) COHORT_IN_CALL;
  absl::Status EnqueueTransfers(const Operation& operation) COHORT_IN_CALL;
  absl::Status AwaitQueuedWork() COHORT_IN_CALL;
  void FailFromCall(const absl::Status& status) COHORT_IN_CALL;
  // Says what is behind an error from a call that may have bound multicast memory.
  absl::Status Diagnosed(const absl::Status& status) const COHORT_IN_CALL;
  // The same for a call that may bind the communicator's credits or data.
  absl::Status DiagnosedOwnBind(const absl::Status& status) COHORT_IN_CALL;
  // Frees what is ours of it, once NCCL's own free has given `status`.
  absl::Status Forget(absl::Status status) COHORT_IN_CALL;
#undef COHORT_IN_CALL

  // Runs `calls` with `call_mutex_` held, and waits for a nonblocking communicator to finish them.
  // Stale once the communicator has been released.
  absl::Status InTurn(absl::FunctionRef<absl::Status()> calls) ABSL_LOCKS_EXCLUDED(call_mutex_);
  // For a parent.
  absl::Status Split(int color, int key, ncclComm_t* child, ncclConfig_t* config);
  // Runs `calls` while no other member of its family is being made or freed.
  absl::Status InFamilyTurn(absl::FunctionRef<absl::Status()> calls) const;
  // Waits until a nonblocking communicator has finished the call that gave `status`.
  absl::Status Finished(absl::Status status);
  absl::Status AwaitCall();
  absl::StatusOr<ncclResult_t> AsyncState() const;
  absl::StatusOr<bool> Reached(const gpu::Event& event) const;
  absl::Status Asleep() const;
  absl::Status FindFault(Instant now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(check_mutex_);
  // From here on the watchdog keeps away.
  void StopChecks();
  // Whether NCCL's free stopped short, at buffers that a suspend had unmapped.
  bool FreedAsleep() const;
  std::optional<Loss> KnownLoss() const override;

  // NCCL writes the handle before it waits for peers, which is what lets Abort stop a creation.
  // A child's comes only at the end, and until then the parent's Abort stops it.
  ncclComm_t handle() const { return std::atomic_ref(handle_).load(); }
  const gpu::Nccl& nccl() const { return nccl_; }

  const gpu::Nccl& nccl_;
  const NcclSettings settings_;
  const std::shared_ptr<NcclCommunicator> parent_;
  const std::string log_name_;  // NCCL keeps a pointer to it.
  // Dropped, like the events, with `call_mutex_` held and after StopChecks, so either mutex keeps
  // it.
  std::shared_ptr<gpu::NcclDevice> gpu_;
  const std::weak_ptr<gpu::NcclDevice> weak_gpu_;  // For threads that hold neither.
  std::byte* const barrier_word_;
  mutable ncclComm_t handle_ = nullptr;
  std::atomic<bool> begun_ = false;
  std::atomic<bool> created_ = false;
  std::atomic<bool> freed_ = false;  // One that is borrowed, or whose release failed, never is.
  std::atomic<bool> bind_failed_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<uint64_t> sleeping_bytes_ = 0;
  bool finalized_ ABSL_GUARDED_BY(call_mutex_) = false;
  Signal stopped_;  // By Abort, which has then ended any nonblocking call that was cut short.
  gpu::GraphCounter graphs_;
  std::optional<nvls::Rehearsal> rehearsal_ ABSL_GUARDED_BY(call_mutex_);

  // Work on a communicator runs in order, so the last event stands for all of it. There are two so
  // that the watchdog can time one while new work moves the other along.
  std::array<gpu::Event, 2> events_;
  // Keeps them and `gpu_` for HasUnfinishedWork, whose thread an abort may have given up on.
  mutable Mutex events_mutex_;
  std::atomic<int> current_event_ = 0;
  std::atomic<int64_t> events_recorded_ = 0;
  std::atomic<bool> unwatched_work_ = false;

  // Also keeps the handle alive for the watchdog, which only ever tries `call_mutex_`.
  Mutex check_mutex_;
  bool checkable_ ABSL_GUARDED_BY(check_mutex_) = false;
  int64_t events_timed_ ABSL_GUARDED_BY(check_mutex_) = 0;
  std::optional<Instant> timing_since_ ABSL_GUARDED_BY(check_mutex_);
};

}  // namespace cohort::internal
