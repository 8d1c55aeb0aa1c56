#include "pg/lifecycle/call.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/wire.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

// Says what the works that have not ended are doing.
std::string Running(absl::Span<const std::shared_ptr<Work>> works) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string_view> running;
  for (const auto& work : works) {
    if (work->done()) continue;
    if (running.size() == kMostNamed) return absl::StrJoin(running, ", ") + " and more";
    running.push_back(work->what());
  }
  return absl::StrJoin(running, ", ");
}

// One thread that calls on the registries of two ranks in turn waits for itself.
absl::Status PointingAtMates(const absl::Status& failure, const Members& process_ranks) {
  const Members here = Among(AbsentRanks(failure), process_ranks);
  if (here.empty()) return failure;
  return Annotate("", failure,
                  absl::StrCat(". This process also has ", RanksText(here),
                               "; give each of its registries a thread of its own"));
}

}  // namespace

absl::Status BelongsToParent() {
  return absl::FailedPreconditionError(
      "the registry belongs to the parent of this forked process; use it only there");
}

absl::Status TooLateForCuda() {
  return absl::FailedPreconditionError(
      "the process is exiting, and CUDA may have unloaded; make the call before main returns, or "
      "leave the groups to the system");
}

std::shared_ptr<Work> Executor::Start(std::string what, Task task, WorkerPool::Where where) {
  auto recorded = [recorder = recorder, backend = backend, what, task = std::move(task)] {
    FlightRecorder::Span span(*recorder, what);
    absl::Status status = backend->OnDevice(task);
    span.SetOutcome(status);
    return status;
  };
  return pool.Start(std::move(what), std::move(recorded), where);
}

CallGate::CallGate(std::shared_ptr<Ledger> ledger, std::shared_ptr<Mailbox> mailbox,
                   const Backends& backends, std::shared_ptr<FlightRecorder> recorder)
    : ledger_(std::move(ledger)),
      mailbox_(std::move(mailbox)),
      bootstrap_thread_safe_(mailbox_->transport()->thread_safe()),
      backends_(backends),
      recorder_(std::move(recorder)) {}

absl::StatusOr<std::unique_ptr<Call>> CallGate::Begin(std::string name, const Deadline& deadline,
                                                      Call::Kind kind,
                                                      const absl::Status& abort_cause) {
  std::unique_ptr<Call> call(new Call(*this, std::move(name), kind, deadline));
  if (const absl::Status refusal = call->Admit(abort_cause); !refusal.ok()) {
    return Annotate(absl::StrCat(call->name(), " was refused: "), refusal);
  }
  call->admitted_ = true;
  const Caller::Kind role = kind == Call::kLifecycle  ? Caller::kExclusive
                            : kind == Call::kRollCall ? Caller::kCensus
                                                      : Caller::kAside;
  call->attendance_.emplace(mailbox_, Caller{call->name(), role, deadline});
  if (kind == Call::kAside) return call;
  call->span_.emplace(*recorder_, call->name());
  call->workers_.emplace(workers_);
  if (call->may_use_bootstrap()) RunChores(*call);
  return call;
}

void CallGate::RunChores(Call& /*call*/) {
  for (const auto& chore : std::exchange(chores_, {})) chore();
}

Call::Call(CallGate& gate, std::string name, Kind kind, const Deadline& deadline)
    : gate_(gate), name_(std::move(name)), kind_(kind), deadline_(deadline) {}

absl::Status Call::Admit(const absl::Status& abort_cause) {
  if (gate_.in_forked_child()) return BelongsToParent();
  if (kind_ == kAside) return absl::OkStatus();
  if (Resource::Releasing::here(&ledger())) {
    return absl::FailedPreconditionError(
        "it is a lifecycle call inside a release callback; make it before or after the teardown");
  }
  Turn& turn = *gate_.turn_;
  if (kind_ == kAbort) {
    turn.AnnounceAbort(abort_cause);
    announced_ = true;
    has_turn_ = turn.Take(began_ + timing::kMakeWay, /*abort=*/true);
    if (!has_turn_) {
      // The call that has the turn may be inside a host collective, on its caller's own thread.
      for (const auto& communicator : ledger().Present<Communicator>()) {
        communicator->Fail(absl::AbortedError(
            absl::StrCat("\"", communicator->name(), "\" was stopped by ", name_)));
      }
      has_turn_ = turn.Take(abort_deadline(), /*abort=*/true);
    }
  } else {
    has_turn_ = turn.Take(deadline_.vote());
  }
  if (aborts()) {
    const auto in_mpi = [](const auto& one) {
      return one->policy().may_call_mpi && one->in_call();
    };
    may_use_bootstrap_ = workers_may_use_bootstrap() ||
                         (std::this_thread::get_id() == gate_.creator_ &&
                          std::ranges::none_of(ledger().Present<Communicator>(), in_mpi));
  }
  if (!has_turn_) {
    return absl::DeadlineExceededError(
        "another thread's lifecycle call did not end in time; Dump shows which");
  }
  if (gate_.exited_ && backends().primary()->device() != nullptr) return TooLateForCuda();
  if (!aborts() && backends().primary()->Capturing()) {
    return absl::FailedPreconditionError(
        "a CUDA graph is being captured, which allocating or synchronizing would break; end the "
        "capture first, and call WarmUp before the next");
  }
  return absl::OkStatus();
}

Call::~Call() {
  StrandStuckWork(Instant::LongAgo());
  workers_.reset();
  attendance_.reset();
  // Peers may be waiting for its last messages, and the process may exit without a destructor.
  if (admitted_) gate_.mailbox_->Flush(std::min(deadline_.abort(), Now() + timing::kFlush));
  span_.reset();
  if (has_turn_) gate_.turn_->Give();
  if (announced_) gate_.turn_->WithdrawAbort();
}

int Call::rank() const { return gate_.mailbox_->rank(); }
Ledger& Call::ledger() const { return *gate_.ledger_; }
const Backends& Call::backends() const { return gate_.backends_; }
Executor Call::executor() const { return {gate_.workers_, gate_.recorder_, backends().primary()}; }
std::shared_ptr<const Turn> Call::turn() const { return gate_.turn_; }
std::shared_ptr<Signal> Call::Waker() const { return gate_.work_ended_; }
bool Call::workers_may_use_bootstrap() const { return gate_.bootstrap_thread_safe_; }

absl::Status Call::interruption() const {
  if (stop_if_ != nullptr) COHORT_RETURN_IF_ERROR(stop_if_());
  return kind_ == kAbort ? absl::OkStatus() : gate_.turn_->interruption();
}

Instant Call::BeginAbort() {
  const Instant until = abort_deadline();
  latest_abort_ = std::min(latest_abort_, std::max(until, deadline_.abort()));
  return until;
}

void Call::WatchCutShort(Communicator& communicator) {
  communicator.set_cut_short_by(gate_.mailbox_->WatchCutShort(communicator.spec().id));
}

void Call::TellCutShort(const Communicators& communicators, Instant until) {
  if (communicators.empty() || !may_use_bootstrap()) return;
  for (const auto& one : communicators) {
    gate_.mailbox_->TellCutShort(one->spec().id, one->spec().members);
  }
  gate_.mailbox_->Flush(until);
}

absl::Status Call::CheckNotCutShort(const Communicator& communicator) {
  if (!gate_.bootstrap_thread_safe_ && std::this_thread::get_id() != gate_.creator_) {
    return absl::OkStatus();
  }
  COHORT_RETURN_IF_ERROR(gate_.mailbox_->CatchUp(name_, deadline_.vote()));
  const int rank = communicator.cut_short_by();
  if (rank < 0) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("rank ", rank, " aborted it with work in flight, so results may be wrong"));
}

void Call::WithBootstrap(std::function<void()> chore) {
  may_use_bootstrap_ ? chore() : gate_.chores_.push_back(std::move(chore));
}

void Call::RecordRendezvous() {
  if (!span_ || attendance_->attended().empty()) return;
  const Rendezvous& first = *attendance_->attended().front();
  if (std::exchange(recorded_, first.key()) != first.key()) {
    span_->SetRendezvous(first.id(), first.members());
  }
}

template <typename Step>
auto Call::Drive(const char* name, Step step) {
  std::optional<FlightRecorder::Span> span;
  if (span_) span.emplace(*gate_.recorder_, name);
  for (Backoff backoff;; backoff.Pause()) {
    auto result = step(Now(), interruption());
    RecordRendezvous();
    if (result) return *std::move(result);
  }
}

void Call::ForgetAll() { attendance_->Forget(RendezvousList(attendance_->attended())); }

RendezvousPtr Call::Meet(const Members& members, std::string_view purpose) {
  return attendance_->Meet(Now(), members, purpose);
}

absl::StatusOr<std::vector<Ballot>> Call::VoteIn(const RendezvousList& where,
                                                 std::vector<Ballot> ballots,
                                                 const absl::Status& mine,
                                                 absl::Duration patience) {
  attendance_->StartVote(Now(), where, std::move(ballots), mine, absl::Now(), patience);
  auto results = Drive("vote", std::bind_front(&Attendance::StepVote, &*attendance_));
  if (results.ok()) return results;
  absl::Status failure =
      PointingAtMates(results.status(), Without(gate_.process_ranks_, Members::Range(rank(), 1)));
  if (span_) span_->SetOutcome(failure);
  return failure;
}

absl::StatusOr<Ballot> Call::Vote(const RendezvousPtr& rendezvous, Ballot ballot,
                                  const absl::Status& mine) {
  std::vector<Ballot> ballots;
  ballots.push_back(std::move(ballot));
  COHORT_ASSIGN_OR_RETURN(ballots, VoteIn({rendezvous}, std::move(ballots), mine));
  return std::move(ballots.front());
}

absl::Status Call::Vote(const RendezvousList& where, const absl::Status& mine) {
  if (where.empty()) return mine;
  return VoteIn(where, std::vector(where.size(), NewBallot()), mine).status();
}

absl::Status Call::VoteToEnter(const RendezvousPtr& rendezvous, const absl::Status& mine) {
  const absl::Duration patience = mine.ok() ? timing::kBindingVote : timing::kInFlight;
  return VoteIn({rendezvous}, {NewBallot()}, mine, patience).status();
}

absl::StatusOr<std::vector<std::string>> Call::Gather(Rendezvous& rendezvous,
                                                      std::vector<Tally> tallies) {
  if (tallies.empty()) return std::vector<std::string>();
  attendance_->StartGather(rendezvous, std::move(tallies));
  return Drive("gather", [&](Instant now, const absl::Status& interrupted) {
    return attendance_->StepGather(now, rendezvous, interrupted);
  });
}

absl::Status Call::TakeCensus(Membership& membership) {
  Census census(*attendance_, membership, Now());
  absl::Status status = Drive("vote", std::bind_front(&Census::Step, &census));
  span_->SetOutcome(status);
  return status;
}

absl::StatusOr<Assembly::Outcome> Call::Assemble(Membership& membership, Assembly::Wish wish) {
  Assembly assembly(*attendance_, membership, std::move(wish), Now());
  absl::StatusOr<Assembly::Outcome> outcome =
      Drive("vote", std::bind_front(&Assembly::Step, &assembly));
  span_->SetOutcome(outcome.status());
  return outcome;
}

void Call::GiveTurn() {
  // The turn is also what keeps two threads out of a bootstrap that cannot bear them.
  if (workers_may_use_bootstrap() && std::exchange(has_turn_, false)) gate_.turn_->Give();
}

bool Call::TakeTurn(Instant until) { return has_turn_ = has_turn_ || gate_.turn_->Take(until); }

// To wait for the turn while peers hold theirs could deadlock, so each only tries. After a miss all
// pause, for a share of the time so far that differs from one rendezvous to another.
absl::Status Call::VoteForTurn(const RendezvousPtr& rendezvous) {
  const Instant start = Now();
  absl::Status status;
  for (int tries = 0;; ++tries) {
    Ballot ballot = NewBallot();
    if (!TakeTurn(Now())) ballot.Max("missed", 1);
    status.Update(interruption());
    COHORT_ASSIGN_OR_RETURN(const Ballot all, Vote(rendezvous, std::move(ballot), status));
    if (!all.MaxOf("missed")) return absl::OkStatus();
    GiveTurn();
    const int eighths = StableHash(rendezvous->id(), absl::StrCat(tries)) % 8;
    const Instant until = Now() + std::min(Now() - start, deadline_.answer_bound()) * eighths / 8;
    constexpr std::string_view kBusy = "waiting for another thread's lifecycle call";
    status = StepWork(kBusy);
    if (status.ok()) status = Await(kBusy, [&] { return Now() >= until; });
  }
}

absl::Status Call::StepWork(std::string_view busy) {
  const Instant now = Now();
  absl::Status status = attendance_->StepWork(now, busy, interruption());
  RecordRendezvous();
  if (now < deadline_.work() || gate_.workers_.shortage().ok()) return status;
  return Annotate(absl::StrCat("while ", busy, ", it "), gate_.workers_.shortage());
}

std::shared_ptr<Work> Call::Start(std::string what, Task task, WorkerPool::Where where) {
  return works_.emplace_back(executor().Start(std::move(what), std::move(task), where));
}

// A step visits every rendezvous, of which a teardown has one for each group. So steps go by the
// clock, and not by the number of works that end.
absl::Status Call::AwaitThat(absl::FunctionRef<std::string()> busy,
                             absl::FunctionRef<bool()> done) {
  while (true) {
    const uint64_t seen = gate_.work_ended_->count();
    if (done()) return absl::OkStatus();
    if (Now() >= next_step_) {
      COHORT_RETURN_IF_ERROR(StepWork(busy()));
      next_step_ = Now() + timing::kMailboxPeriod;
    }
    gate_.work_ended_->WaitPast(seen, next_step_);
  }
}

absl::Status Call::Await(std::string_view what, absl::FunctionRef<bool()> done) {
  return AwaitThat([&] { return std::string(what); }, done);
}

absl::Status Call::Await(const Works& works) {
  absl::Span<const std::shared_ptr<Work>> left = works;
  absl::Status failure;
  const auto look_for_failure = [&] {
    for (const auto& work : left) {
      if (work->done()) failure.Update(work->status());
    }
    return Running(left);
  };
  const absl::Status stopped = AwaitThat(look_for_failure, [&] {
    for (; !left.empty() && left.front()->done(); left.remove_prefix(1)) {
      failure.Update(left.front()->status());
    }
    return left.empty() || !failure.ok();
  });
  return failure.ok() ? stopped : failure;
}

absl::Status Call::Run(std::string what, Task task, WorkerPool::Where where) {
  return Await({Start(std::move(what), std::move(task), where)});
}

absl::Status Call::RunPaced(std::vector<std::pair<std::string, Task>> tasks, size_t width) {
  Works works;
  Works running;
  // Waits until at most `most` are running. False if they stall first.
  const auto thin_out = [&](size_t most) -> absl::StatusOr<bool> {
    Instant until = Now() + timing::kCreationStall;
    COHORT_RETURN_IF_ERROR(AwaitThat([&] { return Running(running); },
                                     [&] {
                                       if (std::erase_if(running, std::mem_fn(&Work::done)))
                                         until = Now() + timing::kCreationStall;
                                       return running.size() <= most || Now() >= until;
                                     }));
    return running.size() <= most;
  };
  absl::StatusOr<bool> moving = true;
  for (auto& [what, task] : tasks) {
    if (moving.value_or(false)) moving = thin_out(width - 1);
    running.push_back(works.emplace_back(Start(std::move(what), std::move(task))));
  }
  // After a failure, those that began late get time to meet their peers: an abort before that
  // strands sockets in NCCL.
  if (works.size() > width && moving.ok()) moving = thin_out(0);
  if (moving.ok()) return Await(works);
  for (const auto& work : works) {
    if (work->done()) COHORT_RETURN_IF_ERROR(work->status());
  }
  return moving.status();
}

void Call::StrandStuckWork(Instant until) {
  for (const auto& work : std::exchange(works_, {})) {
    if (work->Wait(until) || work->Withdraw()) continue;
    ledger().AddLeftover({.kind = "thread",
                          .name = work->what(),
                          .detail = absl::StrCat("it was stuck when ", name_, " returned"),
                          .work = work});
  }
}

}  // namespace cohort::internal
