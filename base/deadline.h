// A call's timeline, and every fixed time that bears on it. docs/internals.md draws it.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/clock.h"

namespace cohort::internal {
namespace timing {

// Work stops this long before the deadline, or an eighth of the timeout if that is less.
inline constexpr absl::Duration kLongestVote = absl::Milliseconds(500);
// From the deadline until the roll call's verdict should have reached every rank, and until a rank
// stops waiting for it.
inline constexpr absl::Duration kVerdict = absl::Milliseconds(400);
inline constexpr absl::Duration kGiveUp = absl::Milliseconds(800);
// A rank has a fifth of the timeout to answer the roll call, within these limits, and at least as
// long as the asker takes to read its inbox so many times.
inline constexpr absl::Duration kShortestAnswerBound = absl::Milliseconds(400);
inline constexpr absl::Duration kLongestAnswerBound = absl::Seconds(3);
inline constexpr int kLooksInBound = 16;
// A live rank's answer may wait behind other store calls, so it has time for this many too.
inline constexpr int kStoreCallsInBound = 48;
// From these times for one call, a store is called slow, is not waited for when a call returns, and
// is given up on when the registry ends.
inline constexpr absl::Duration kSlowStoreCall = absl::Milliseconds(10);
inline constexpr absl::Duration kStalledStoreCall = absl::Milliseconds(200);
inline constexpr absl::Duration kStuckStoreCall = absl::Seconds(1);
// How long a call that returns waits for its last messages to leave.
inline constexpr absl::Duration kFlush = absl::Seconds(1);
// How long the end of an MPI bootstrap waits for the other ranks'.
inline constexpr absl::Duration kLinger = absl::Milliseconds(200);
// From the deadline until the call returns. The API promises 2 s.
inline constexpr absl::Duration kOverrun = absl::Milliseconds(1900);
// An abort that begins well before the deadline gets longer, but not all the time that is left.
inline constexpr absl::Duration kLongestAbort = absl::Seconds(30);
inline constexpr absl::Duration kShortestAbort = absl::Seconds(1);
// Long enough for a message that is on its way to arrive.
inline constexpr absl::Duration kInFlight = absl::Milliseconds(100);
// How soon a call that waits for its own work notices a message.
inline constexpr absl::Duration kMailboxPeriod = absl::Milliseconds(5);
// How long an Abort waits for the running call to make way, before it fails the communicators.
inline constexpr absl::Duration kMakeWay = absl::Seconds(1);
// How long a destroy that has begun may hold up an Abort.
inline constexpr absl::Duration kInterruptedPatience = absl::Milliseconds(1500);
// How long an abort waits for the other members' aborts, without which MPI can free nothing.
inline constexpr absl::Duration kPeersAbort = absl::Milliseconds(250);
// How long an Abort waits for the result of a vote that binds this rank to enter a call of MPI's.
inline constexpr absl::Duration kBindingVote = absl::Seconds(5);
// CUDA reports a graph's end a moment late, and NCCL frees nothing while one lives.
inline constexpr absl::Duration kGraphPatience = absl::Seconds(1);
// A creation that takes longer is waiting for something other than a core.
inline constexpr absl::Duration kCreationStall = absl::Milliseconds(500);
// Between tries to bind multicast memory, as while the fabric starts.
inline constexpr absl::Duration kBindPause = absl::Milliseconds(200);
// How long an abort waits for the caller's own code, at each step that runs any.
inline constexpr absl::Duration kLongestCallbackInAbort = absl::Seconds(2);
// How soon a teardown that waits for a release looks up, and the least that freeing memory gets.
inline constexpr absl::Duration kReleasePeriod = absl::Milliseconds(50);
// How long work gets to end once nothing holds it up.
inline constexpr absl::Duration kWorkWindsUp = absl::Milliseconds(200);
// The watchdog looks twenty times in a collective deadline, within these limits.
inline constexpr absl::Duration kShortestPatrol = absl::Milliseconds(10);
inline constexpr absl::Duration kLongestPatrol = absl::Milliseconds(100);
// A rank that watches another asks it so often, and names it after so long without an answer. On a
// slow store that is at least the time of kStoreCallsInBound calls.
inline constexpr absl::Duration kPingPeriod = absl::Milliseconds(250);
inline constexpr absl::Duration kSilence = absl::Seconds(1);
// How often a rank reads its inbox while it watches, and while it only listens for faults.
inline constexpr absl::Duration kWatchingPeriod = absl::Milliseconds(20);
inline constexpr absl::Duration kListeningPeriod = absl::Milliseconds(400);
// After a fault, work that does not end within this is taken to be held up by it.
inline constexpr absl::Duration kStalledWork = absl::Milliseconds(250);
// Work that has run this long no longer counts against a pool's bound.
inline constexpr absl::Duration kWorkerStall = absl::Milliseconds(20);

}  // namespace timing

// The moments of one call, fixed when it begins.
class Deadline {
 public:
  Deadline(Instant began, absl::Duration timeout);

  Instant began() const { return began_; }
  absl::Duration timeout() const { return timeout_; }

  // When work must stop, which leaves a moment to vote on it.
  Instant work() const { return work_; }
  // The deadline proper, by which the last vote must be complete.
  Instant vote() const { return vote_; }
  // When a rank stops waiting to hear who is absent.
  Instant roll_call() const { return roll_call_; }
  // When the call returns, whatever its abort has left undone.
  Instant abort() const { return abort_; }
  // The same as roll_call(), unless an abort has used up that time before the vote begins at `now`.
  Instant GiveUpFrom(Instant now) const;
  // When an abort that begins at `now` must be given up on.
  Instant AbortFrom(Instant now) const;
  // Not OK from work() on. `busy` says what the work is.
  absl::Status CheckWork(Instant now, std::string_view busy) const;

  // How long a question of the roll call must go unanswered before a rank is called silent.
  absl::Duration answer_bound() const { return answer_bound_; }
  // When the roll call begins, if no round has ended since `progressed`.
  Instant RollCallFrom(Instant progressed, absl::Duration store_call) const;

 private:
  Instant began_;
  absl::Duration timeout_;
  Instant vote_;
  Instant work_;
  Instant roll_call_;
  Instant abort_;
  absl::Duration answer_bound_;
};

}  // namespace cohort::internal
