#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "pg/core/ballot.h"
#include "pg/core/core.h"
#include "pg/core/meeting.h"

namespace cohort::internal {

using Jobs = std::vector<std::shared_ptr<Job>>;
using Meetings = std::vector<std::shared_ptr<Meeting>>;

// One call on a registry, from its start to its return: its turn, its deadline, and every way in
// which it may wait. Each wait keeps answering the call's meetings, and ends by the deadline.
class Session {
 public:
  enum Kind {
    kLifecycle,
    kRollCall,  // A lifecycle call that ranks may enter while others are still in another.
    kAbort,
    kAside,  // Takes no turn, and may run during a capture: it touches only the mailbox.
  };

  Session(Core& core, std::string call, Kind kind = kLifecycle,
          std::optional<absl::Duration> timeout = std::nullopt);
  ~Session();
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Not OK if the call must return at once, having done nothing.
  const absl::Status& refusal() const { return refusal_; }

  Core& core() const { return core_; }
  const std::string& call() const { return call_; }
  absl::Time began() const { return began_; }
  // When work must stop, which leaves a moment to vote on it.
  absl::Time work_deadline() const { return work_deadline_; }
  // When an abort that begins now must be given up on.
  absl::Time abort_deadline() const;
  // Not OK once an Abort is waiting for this call to wind up.
  absl::Status interruption() const;
  // False in an Abort on a thread that MPI's thread level keeps from MPI.
  bool may_use_bootstrap() const { return may_use_bootstrap_; }

  std::shared_ptr<Meeting> Meet(const Members& members, std::string_view purpose = "");
  void Attend(const std::shared_ptr<Meeting>& meeting);
  // From now on, what becomes of the meeting does not stop this call.
  void Forget(const std::shared_ptr<Meeting>& meeting) { std::erase(meetings_, meeting); }
  // Interrupts the call once the resource, which must outlive it, is released.
  void EndWith(const Resource& resource) { ends_with_ = &resource; }

  // A ballot that names this call.
  Ballot NewBallot() const;
  // Gives all members the merged ballot, or the same error: the first cause among everyone's
  // `mine`, a disagreement, or who did not come.
  absl::StatusOr<Ballot> Vote(const std::shared_ptr<Meeting>& meeting, Ballot ballot,
                              const absl::Status& mine = absl::OkStatus());
  // Votes in several meetings at once, so their order cannot matter.
  absl::Status Vote(const Meetings& meetings, const absl::Status& mine);
  // After an error, go on to a vote with it.
  absl::StatusOr<std::vector<std::string>> Gather(Meeting& meeting, std::vector<Tally> tallies);

  // Work that `touches_host` communicators runs right here if MPI's thread level demands it.
  std::shared_ptr<Job> Start(std::string what, std::function<absl::Status()> work,
                             bool touches_host = false);
  // Until all are done, or one fails, or a peer does, or time is up. After an error, vote with it.
  absl::Status Await(const Jobs& jobs);
  absl::Status Run(std::string what, std::function<absl::Status()> work, bool touches_host = false);
  // The same for any condition. `what` is what it waits for.
  absl::Status Await(std::string_view what, absl::FunctionRef<bool()> done);

  // Takes a job off this session's hands.
  void Disown(const std::shared_ptr<Job>& job);
  // Records the jobs that are not done by `until` as stranded threads.
  void SetAsideStuckJobs(absl::Time until);

 private:
  absl::Status Admit(Kind kind);
  // Moves all meetings on. An error ends them.
  absl::Status Step(std::string_view busy);
  // Not OK if work should stop for the next vote.
  absl::Status ReasonToStop(std::string_view busy) const;
  absl::StatusOr<std::vector<Ballot>> VoteIn(const Meetings& meetings, Ballot ballot,
                                             const absl::Status& mine);
  void BreakDeadlock(Meeting& meeting);

  Core& core_;
  const std::string call_;
  const Kind kind_;
  const absl::Time began_ = absl::Now();
  const absl::Time deadline_;
  const absl::Time work_deadline_;
  std::optional<Recorder::Span> span_;
  bool has_turn_ = false;
  bool may_use_bootstrap_ = true;
  const Resource* ends_with_ = nullptr;
  absl::Status refusal_;
  Meetings meetings_;
  Jobs jobs_;
  std::optional<std::pair<MeetingKey, absl::Time>> rival_;  // And since when it has waited.
};

// Whether a wait ended only because of what happened to someone else.
bool IsSecondHand(const absl::Status& status);

}  // namespace cohort::internal
