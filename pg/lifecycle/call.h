#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/deadline.h"
#include "base/turn.h"
#include "pg/backend/backend.h"
#include "pg/coordination/assembly.h"
#include "pg/ledger/ledger.h"

namespace cohort::internal {

using Task = std::function<absl::Status()>;
using Works = std::vector<std::shared_ptr<Work>>;
using RendezvousPtr = std::shared_ptr<Rendezvous>;

// Why a call is refused in a forked child, and once the process has begun to exit.
absl::Status BelongsToParent();
absl::Status TooLateForCuda();

// Starts work on the backend's device, and records it. It may outlive the registry.
struct Executor {
  std::shared_ptr<Work> Start(std::string what, Task task, WorkerPool::Where where);

  WorkerPool pool;
  std::shared_ptr<FlightRecorder> recorder;
  std::shared_ptr<CollectiveBackend> backend;
};

class CallGate;

// One call on a registry, from its start to its return: its turn, its deadline, its rendezvous and
// its work. Each of its waits keeps answering the rendezvous, and ends by the deadline. A function
// that takes a Call may rely on the turn.
class Call {
 public:
  enum Kind {
    kLifecycle,
    kRollCall,  // A lifecycle call that ranks may enter while others are still in another.
    kFirstUse,  // One that gives up its turn while it waits for peers, so it has no place in order.
    kChange,    // A lifecycle call that ranks may enter from any other, as after a loss.
    kAbort,
    kContain,  // An abort of some groups, which interrupts nobody.
    kAside,    // Takes no turn, and may run during a capture: it touches only the mailbox.
  };

  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const std::string& name() const { return name_; }
  int rank() const;
  Ledger& ledger() const;
  const Backends& backends() const;
  Executor executor() const;
  std::shared_ptr<const Turn> turn() const;

  const Deadline& deadline() const { return deadline_; }
  // The deadline may be older.
  Instant began() const { return began_; }
  // When an abort that begins now must be given up on.
  Instant abort_deadline() const { return std::min(deadline_.AbortFrom(Now()), latest_abort_); }
  // The same for one that does begin, or a free that may use up its time. Only a call's first is
  // granted time beyond the deadline's.
  Instant BeginAbort();
  // Not OK once the call should wind up, as when an Abort waits for it.
  absl::Status interruption() const;
  // Interrupts the call once `check` gives an error. Null ends that.
  void StopIf(Task check) { stop_if_ = std::move(check); }

  // Whether workers may call MPI, and whether this thread may: in an Abort it can be any thread.
  bool workers_may_use_bootstrap() const;
  bool may_use_bootstrap() const { return may_use_bootstrap_; }
  // Runs `chore` now if this thread may, and otherwise at the start of the next call that may.
  void WithBootstrap(std::function<void()> chore);

  RendezvousPtr Meet(const Members& members, std::string_view purpose = "");
  void Attend(const RendezvousPtr& one) { attendance_->Attend(Now(), one); }
  // From now on, what becomes of these does not stop this call.
  void Forget(const RendezvousList& some) { attendance_->Forget(some); }
  void ForgetAll();
  // A ballot that names this call.
  Ballot NewBallot() const { return attendance_->NewBallot(); }
  // Gives all members the merged ballot, or the same error: the first cause among everyone's
  // `mine`, a disagreement, or who did not come.
  absl::StatusOr<Ballot> Vote(const RendezvousPtr& rendezvous, Ballot ballot,
                              const absl::Status& mine = absl::OkStatus());
  // Votes in several rendezvous at once, so their order cannot matter.
  absl::Status Vote(const RendezvousList& where, const absl::Status& mine);
  // The same with a ballot for each.
  absl::StatusOr<std::vector<Ballot>> VoteIn(const RendezvousList& where,
                                             std::vector<Ballot> ballots, const absl::Status& mine,
                                             absl::Duration patience = timing::kInFlight);
  // A vote after which the members enter a call that blocks until all do. A rank that has voted for
  // it stays for the result, even if it is interrupted.
  absl::Status VoteToEnter(const RendezvousPtr& rendezvous, const absl::Status& mine);
  // After an error, go on to a vote with it.
  absl::StatusOr<std::vector<std::string>> Gather(Rendezvous& rendezvous,
                                                  std::vector<Tally> tallies);
  // Meets the view's members, or names the silent ones. It may move this rank on to a later view.
  absl::Status TakeCensus(Membership& membership);
  // One try. It may commit a view even if it fails.
  absl::StatusOr<Assembly::Outcome> Assemble(Membership& membership, Assembly::Wish wish);

  // See Mailbox for these. The last two do nothing on a thread that may not use the bootstrap.
  void WatchCutShort(Communicator& communicator);
  void TellCutShort(const Communicators& communicators, Instant until);
  absl::Status CheckNotCutShort(const Communicator& communicator);

  // For kFirstUse. Lets other threads' calls run, until all members have the turn at once again.
  void GiveTurn();
  absl::Status VoteForTurn(const RendezvousPtr& rendezvous);
  bool TakeTurn(Instant until);

  std::shared_ptr<Work> Start(std::string what, Task task,
                              WorkerPool::Where where = WorkerPool::kAtOnce);
  // Until all are done, or one fails, or a peer does, or time is up. After an error, vote with it.
  absl::Status Await(const Works& works);
  absl::Status Run(std::string what, Task task, WorkerPool::Where where = WorkerPool::kAtOnce);
  // The same for any condition that the end of some work may make true. `what` is what it waits
  // for.
  absl::Status Await(std::string_view what, absl::FunctionRef<bool()> done);
  // Work that makes such a condition true before its end notifies this.
  std::shared_ptr<Signal> Waker() const;
  // Starts the tasks in order, `width` at a time, and awaits them. The width is only a pace: when
  // none ends for a while the rest start at once, so peers need share neither it nor the order.
  // Every task is started whatever happens, since peers wait in theirs.
  absl::Status RunPaced(std::vector<std::pair<std::string, Task>> tasks, size_t width);
  // Records the work that is not done by `until` as stranded threads.
  void StrandStuckWork(Instant until);

 private:
  friend class CallGate;

  Call(CallGate& gate, std::string name, Kind kind, const Deadline& deadline);

  bool aborts() const { return kind_ == kAbort || kind_ == kContain; }
  absl::Status Admit(const absl::Status& abort_cause);
  void RecordRendezvous();
  // Steps a round, with pauses, until it gives its result.
  template <typename Step>
  auto Drive(const char* name, Step step);
  // Not OK if work should stop for the next vote.
  absl::Status StepWork(std::string_view busy);
  absl::Status AwaitThat(absl::FunctionRef<std::string()> busy, absl::FunctionRef<bool()> done);

  CallGate& gate_;
  const std::string name_;
  const Kind kind_;
  const Deadline deadline_;
  const Instant began_ = Now();
  bool admitted_ = false;
  bool announced_ = false;
  bool has_turn_ = false;
  bool may_use_bootstrap_ = true;
  std::optional<WorkerPool::Hold> workers_;
  std::optional<FlightRecorder::Span> span_;
  std::optional<Attendance> attendance_;
  std::optional<RendezvousKey> recorded_;
  Instant latest_abort_ = Instant::Never();
  Instant next_step_ = Instant::LongAgo();
  Task stop_if_;
  Works works_;
};

// Admits a registry's calls, one at a time, and owns their workers. Thread-safe.
class CallGate {
 public:
  // `backends` must outlive it.
  CallGate(std::shared_ptr<Ledger> ledger, std::shared_ptr<Mailbox> mailbox,
           const Backends& backends, std::shared_ptr<FlightRecorder> recorder);

  // Waits for the turn. After an error nothing has been done. A call of kind kAbort first makes the
  // running one wind up, with `abort_cause`.
  absl::StatusOr<std::unique_ptr<Call>> Begin(std::string name, const Deadline& deadline,
                                              Call::Kind kind = Call::kLifecycle,
                                              const absl::Status& abort_cause = absl::OkStatus());

  bool in_forked_child() const { return getpid() != process_; }
  // Runs what Call::WithBootstrap has put off.
  void RunChores(Call& call);
  // The ranks that live in this process, which a timeout points out.
  void set_process_ranks(Call& /*call*/, Members ranks) { process_ranks_ = std::move(ranks); }
  // From now on, calls that would need CUDA are refused.
  void MarkExited(Call& /*call*/) { exited_ = true; }

 private:
  friend class Call;

  const pid_t process_ = getpid();
  const std::thread::id creator_ = std::this_thread::get_id();
  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<Mailbox> mailbox_;
  const bool bootstrap_thread_safe_;
  const Backends& backends_;
  const std::shared_ptr<FlightRecorder> recorder_;
  const std::shared_ptr<Signal> work_ended_ = std::make_shared<Signal>();
  WorkerPool workers_{work_ended_};
  const std::shared_ptr<Turn> turn_ = std::make_shared<Turn>();
  Members process_ranks_;  // Fixed once the registry has started.
  // For whoever has the turn.
  bool exited_ = false;
  std::vector<std::function<void()>> chores_;
};

}  // namespace cohort::internal
