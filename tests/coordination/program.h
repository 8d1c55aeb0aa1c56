// What a simulated rank runs: a job that recovers from its failures, as a state machine over the
// library's own Attendance, Census and Membership.
//
//   Initialize -> train -> (a peer fails) -> abort -> RollCall -> Initialize over the rest -> ...
#pragma once

#include <memory>
#include <optional>

#include "pg/coordination/membership.h"
#include "tests/coordination/scenario.h"

namespace cohort::test {

// Each must trip one of the checks.
enum class PlantedBug {
  kNone,
  kClockStepsBack,
  kLooksNotTaken,
  kNoQuorum,
  kRendezvousKept,
  kNoSummons
};

class Program {
 public:
  // A call that has ended.
  struct Return {
    std::string call;
    Instant began;
    absl::Status status;
  };

  Program(const Scenario& scenario, std::shared_ptr<internal::Transport> transport, PlantedBug bug);

  bool in_call() const { return attendance_.has_value(); }
  bool training() const { return phase_ == kTraining; }
  bool stopped() const { return phase_ == kStopped; }
  bool committing() const { return phase_ == kCommitting; }
  const internal::View& view() const { return membership_.view(); }
  internal::Mailbox& mailbox() const { return *mailbox_; }
  // When its work ends, if it has any.
  Instant work_ends() const { return phase_ == kWorking ? work_ends_ : Instant::Never(); }

  // Enters its next call if it is in none, and steps it.
  std::optional<Return> Step(Instant now, Random& random);
  // Aborts, and goes on to a roll call if it has a recovery left.
  void Recover();
  void Suffer(const Fault& fault);
  void End();

 private:
  enum Phase { kRollCall, kProposing, kGathering, kWorking, kCommitting, kTraining, kStopped };

  void Enter(Instant now);
  std::optional<absl::Status> StepCall(Instant now, Random& random);
  void VoteToCommit(Instant now, const absl::Status& mine);

  const Scenario& scenario_;
  const PlantedBug bug_;
  const std::shared_ptr<internal::Mailbox> mailbox_;
  internal::Membership membership_;
  Phase phase_;
  int recoveries_;
  Members chosen_;  // For the next Initialize.

  Instant began_;
  std::optional<internal::Attendance> attendance_;
  std::optional<internal::Census> census_;
  std::shared_ptr<internal::Rendezvous> rendezvous_;
  std::shared_ptr<internal::Rendezvous> farewell_;
  internal::View prepared_;
  Instant work_ends_;
  absl::Duration slow_work_;
  absl::Status work_status_;
  absl::Status interruption_;
};

}  // namespace cohort::test
