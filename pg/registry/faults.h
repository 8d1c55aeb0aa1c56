#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "pg/coordination/lookout.h"
#include "pg/lifecycle/herald.h"
#include "pg/lifecycle/patrol.h"
#include "pg/lifecycle/releaser.h"

namespace cohort::internal {

// What a registry does unasked. The watchdog's thread finds work that has failed or is overdue, and
// aborts everything or contains the fault. The lookout's thread keeps the roster, and fails the
// communicators of ranks that have gone; it never waits, or this rank would look lost. Thread-safe.
class Faults {
 public:
  // While one lives, the call that holds it deals with any fault, and the watchdog aborts nothing.
  class Handover {
   public:
    explicit Handover(Faults& faults) : faults_(faults) { faults_.handed_over_ = true; }
    ~Handover() { faults_.handed_over_ = false; }
    Handover(const Handover&) = delete;
    Handover& operator=(const Handover&) = delete;

   private:
    Faults& faults_;
  };

  static bool NeedsLookout(const Options& options, const Transport& transport);

  // The references must outlive it.
  Faults(CallGate& gate, Ledger& ledger, std::shared_ptr<Mailbox> mailbox, const Backends& backends,
         GroupTable& table, Releaser& releaser, std::shared_ptr<Fence> fence,
         std::shared_ptr<const FlightRecorder> recorder, const Options& options);

  // Starts the threads that the options call for. They hold `self` only during a round.
  absl::Status Start(const std::shared_ptr<Faults>& self);
  absl::Status StartLookout(const std::shared_ptr<Faults>& self);
  void StopWatchdog(const Deadline& deadline);
  // Says goodbye, and stops the rest.
  void Stop(const Deadline& deadline);
  // Tells the other ranks that this one has left for good. Can be repeated.
  void SayGoodbye();
  // Not OK once the lookout cannot read its inbox.
  absl::Status link() const;

  void TellOfCall(std::string_view name, std::string_view group, const absl::Status& cause,
                  Instant began);
  void TellOfFirstUse(std::string_view group, const absl::Status& cause, Instant began);
  // Comes before a caller gets an error from the group. A contained fault has been stopped by
  // then, so that the caller's next work is not queued behind it.
  void BeforeTelling(const GroupState& group);

  // Aborts the `roots`, the failed communicators that have work in flight, and all whose work may
  // be queued behind theirs. Other failed ones only refuse work, since freeing one would wait for
  // the kernels of all. With no roots, the abort is an unreported one and ends in the background.
  Report Contain(Call& call, Resources roots, absl::Status cause);
  // Fails the communicators whose work does not end within a moment, or cannot be seen to.
  void FailStalled(const absl::Status& cause);

  // Whether any work may have been cut short since Recovered.
  bool disturbed() const { return disturbed_; }
  void NoteDisturbance() { disturbed_ = true; }
  void Recovered();

 private:
  void Watch();
  void CheckCommunicators();
  void AbortAll(const absl::Status& fault);
  void ContainSoon();
  void TellOfFault(Communicator& communicator);
  void TellOfRanks();
  void Dump(bool tell_peers);
  void LookOut();
  void FailBereaved(Instant now);

  CallGate& gate_;
  Ledger& ledger_;
  const std::shared_ptr<Mailbox> mailbox_;
  Roster& roster_;
  const Backends& backends_;
  GroupTable& table_;
  Releaser& releaser_;
  const std::shared_ptr<Fence> fence_;
  const std::shared_ptr<const FlightRecorder> recorder_;
  const Options& options_;
  Herald herald_;
  std::unique_ptr<Patrol> watchdog_;  // These two are set before any other thread can look.
  std::unique_ptr<Patrol> lookout_thread_;

  std::atomic<bool> handed_over_ = false;
  std::atomic<bool> disturbed_ = false;
  std::atomic<bool> to_contain_ = false;
  std::atomic<bool> containing_ = false;
  std::atomic<int64_t> dumped_for_ = 0;  // By Roster::faults.

  // The watchdog's own.
  Roster::Count told_of_;
  int64_t stalled_for_ = -1;  // The latest summons that it has cleared the way for.

  mutable Mutex mutex_;
  std::optional<Lookout> lookout_ ABSL_GUARDED_BY(mutex_);
  absl::Status link_ ABSL_GUARDED_BY(mutex_);
  int64_t age_ ABSL_GUARDED_BY(mutex_) = 0;
  Instant aged_at_ ABSL_GUARDED_BY(mutex_) = Instant::LongAgo();
  bool signed_out_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace cohort::internal
