#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "pg/coordination/ballot.h"
#include "pg/coordination/rendezvous.h"

namespace cohort::internal {

// One call's part in the protocol: the rendezvous that it attends, under its one deadline. It never
// waits and reads no clock. Start a round, then step it until it gives a result.
//
// Each step takes an `interruption`, which is not OK once the call should wind up.
class Attendance {
 public:
  template <typename T>
  using Result = std::optional<absl::StatusOr<T>>;

  Attendance(std::shared_ptr<Mailbox> mailbox, Caller caller)
      : mailbox_(std::move(mailbox)), caller_(std::move(caller)) {}

  Mailbox& mailbox() const { return *mailbox_; }
  // Oldest first.
  const RendezvousList& attended() const { return attended_; }

  std::shared_ptr<Rendezvous> Meet(Instant now, const Members& members,
                                   std::string_view purpose = "",
                                   RendezvousKey::Series series = RendezvousKey::kOrdinary);
  void Attend(Instant now, const std::shared_ptr<Rendezvous>& rendezvous);
  // From now on, what becomes of these does not stop this call.
  void Forget(const RendezvousList& some);

  // Keeps answering while the call does work of its own, which `busy` names. An error says why the
  // work should stop: go on to a vote with it.
  absl::Status StepWork(Instant now, std::string_view busy, const absl::Status& interruption);

  // A ballot that names this call.
  Ballot NewBallot() const;
  // Votes in several rendezvous at once, so their order cannot matter. Peers that have this rank's
  // ballot go on, so after an interruption it still waits for the result as long as `patience`.
  void StartVote(Instant now, RendezvousList where, const Ballot& ballot, const absl::Status& mine,
                 absl::Time wall_time, absl::Duration patience = timing::kInFlight);
  // The same with a ballot for each.
  void StartVote(Instant now, RendezvousList where, std::vector<Ballot> ballots,
                 const absl::Status& mine, absl::Time wall_time,
                 absl::Duration patience = timing::kInFlight);
  // The merged ballots, or an error: the first cause among everyone's `mine`, a disagreement, or
  // who did not come.
  Result<std::vector<Ballot>> StepVote(Instant now, const absl::Status& interruption);

  void StartGather(Rendezvous& rendezvous, std::vector<Tally> tallies);
  // After an error, go on to a vote with it.
  Result<std::vector<std::string>> StepGather(Instant now, Rendezvous& rendezvous,
                                              const absl::Status& interruption);

 private:
  struct Vote {
    RendezvousList where;
    absl::Status mine;
    absl::Duration patience;
    Instant give_up_at;
    Instant leave_at = Instant::Never();
  };

  // Moves every rendezvous on. An error ends them.
  absl::Status Step(Instant now, std::string_view busy, const absl::Status& interruption);
  absl::Status ReasonToStop(Instant now, std::string_view busy) const;
  void BreakDeadlock(Instant now, Rendezvous& rendezvous);

  const std::shared_ptr<Mailbox> mailbox_;
  const Caller caller_;
  RendezvousList attended_;
  Vote vote_;
  std::optional<std::pair<RendezvousKey, Instant>> rival_;  // And since when it has waited.
};

// Whether a wait ended only because of what happened to someone else.
bool IsSecondHand(const absl::Status& status);

}  // namespace cohort::internal
