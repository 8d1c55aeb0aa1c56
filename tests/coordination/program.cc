#include "tests/coordination/program.h"

#include "pg/coordination/errors.h"

namespace cohort::test {

using internal::Ballot;
using internal::Caller;

Program::Program(const Scenario& scenario, std::shared_ptr<internal::Transport> transport,
                 PlantedBug bug)
    : scenario_(scenario),
      bug_(bug),
      mailbox_(std::make_shared<internal::Mailbox>(std::move(transport))),
      membership_(Members::Range(0, scenario.size)),
      phase_(scenario.starts_with_roll_call ? kRollCall : kProposing),
      recoveries_(scenario.recoveries),
      chosen_(membership_.members()) {}

void Program::Enter(Instant now) {
  began_ = now;
  const internal::Deadline deadline(now, scenario_.timeout);
  if (phase_ == kRollCall) {
    attendance_.emplace(mailbox_, Caller{"RollCall", Caller::kCensus, deadline});
    census_.emplace(*attendance_, membership_, now);
    return;
  }
  attendance_.emplace(mailbox_, Caller{"Initialize", Caller::kExclusive, deadline});
  rendezvous_ = attendance_->Meet(now, chosen_);
  Ballot ballot = attendance_->NewBallot();
  membership_.Propose(chosen_, ballot);
  const bool may_go_on = bug_ == PlantedBug::kNoQuorum || membership_.IsQuorum(chosen_);
  attendance_->StartVote(now, {rendezvous_}, ballot,
                         may_go_on ? absl::OkStatus() : absl::FailedPreconditionError("no quorum"),
                         {});
}

void Program::VoteToCommit(Instant now, const absl::Status& mine) {
  phase_ = kCommitting;
  attendance_->StartVote(now, {rendezvous_}, attendance_->NewBallot(), mine, {});
}

std::optional<absl::Status> Program::StepCall(Instant now, Random& random) {
  if (phase_ == kRollCall) return census_->Step(now, interruption_);
  if (phase_ == kProposing) {
    const auto all = attendance_->StepVote(now, interruption_);
    if (!all) return std::nullopt;
    if (!all->ok()) return all->status();
    prepared_ = membership_.Prepare(chosen_, (**all)[0]);
    farewell_ = rendezvous_->OpenFarewell();
    attendance_->StartGather(*rendezvous_, {{"ids", chosen_, "x"}});
    phase_ = kGathering;
  }
  if (phase_ == kGathering) {
    const auto ids = attendance_->StepGather(now, *rendezvous_, interruption_);
    if (!ids) return std::nullopt;
    phase_ = kWorking;
    work_ends_ = now + random.UpTo(scenario_.timeout / 50) + std::exchange(slow_work_, {});
    if (!ids->ok()) VoteToCommit(now, ids->status());
  }
  if (phase_ == kWorking) {
    const absl::Status status = attendance_->StepWork(now, "making groups", interruption_);
    if (status.ok() && now < work_ends_) return std::nullopt;
    VoteToCommit(now, status.ok() ? std::exchange(work_status_, {}) : status);
  }
  const auto all = attendance_->StepVote(now, interruption_);
  if (!all) return std::nullopt;
  if (all->ok()) membership_.Commit(prepared_);
  return all->status();
}

std::optional<Program::Return> Program::Step(Instant now, Random& random) {
  if (!in_call()) Enter(now);
  const bool set_back = bug_ == PlantedBug::kClockStepsBack && now > began_ + scenario_.timeout / 2;
  const std::optional<absl::Status> status =
      StepCall(set_back ? now - absl::Seconds(20) : now, random);
  if (!status) return std::nullopt;

  Return result{phase_ == kRollCall ? "RollCall" : "Initialize", began_, *status};
  census_.reset();
  attendance_.reset();
  if (bug_ != PlantedBug::kRendezvousKept) rendezvous_.reset();
  interruption_ = absl::OkStatus();
  const Members absent = AbsentRanks(*status);
  if (phase_ != kRollCall && status->ok()) {
    phase_ = kTraining;
  } else if (phase_ != kRollCall || (!status->ok() && absent.empty())) {
    Recover();
  } else if (scenario_.promise == Scenario::kExactNames || absent.Contains(mailbox_->rank())) {
    phase_ = kStopped;
  } else {
    chosen_ = internal::Without(membership_.members(), absent);
    phase_ = kProposing;
  }
  return result;
}

void Program::Recover() {
  End();
  phase_ = recoveries_-- > 0 ? kRollCall : kStopped;
}

void Program::End() {
  if (farewell_ != nullptr) std::exchange(farewell_, nullptr)->Leave(absl::AbortedError("aborted"));
}

void Program::Suffer(const Fault& fault) {
  if (fault.kind == Fault::kAbort && in_call()) interruption_ = absl::AbortedError("interrupted");
  if (fault.kind == Fault::kFailWork) work_status_ = absl::InternalError("the work failed");
  if (fault.kind == Fault::kSlowWork) slow_work_ = fault.length;
}

}  // namespace cohort::test
