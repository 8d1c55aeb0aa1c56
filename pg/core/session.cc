#include "pg/core/session.h"

#include <algorithm>
#include <limits>

#include "absl/strings/cord.h"
#include "absl/strings/str_join.h"
#include "pg/core/errors.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/process.h"

namespace cohort::internal {
namespace {

// After the deadline: a roll call, then an abort, all within the 2 s that the API promises.
constexpr absl::Duration kGiveUpAfter = absl::Milliseconds(500);
static_assert(kGiveUpAfter > Meeting::kRollCallTime);
constexpr absl::Duration kAbortEndsAfter = absl::Milliseconds(1900);
// An abort that begins well before the deadline gets longer, but not all the time that is left.
constexpr absl::Duration kLongestAbort = absl::Seconds(30);
constexpr absl::Duration kShortestAbort = absl::Seconds(1);
// Jobs wake a wait themselves; this is only how soon it notices a peer's alarm.
constexpr absl::Duration kMailboxPeriod = absl::Milliseconds(5);
// Long enough for a message that is on its way to arrive.
constexpr absl::Duration kPatience = absl::Milliseconds(100);

constexpr std::string_view kSecondHandPayload = "cohort/second-hand";

absl::Status SecondHand(absl::Status status) {
  status.SetPayload(kSecondHandPayload, absl::Cord());
  return status;
}

bool InHostCollective(const Core& core) {
  return std::ranges::any_of(Only<Communicator>(core.ledger.Present()), [](const auto& one) {
    return one->spec().backend == Backend::kHost && one->in_call();
  });
}

bool Capturing(const Core& core) {
  if (core.gpu == nullptr) return false;
  const gpu::Device& device = *core.gpu->device;
  const gpu::ScopedContext current(device);
  return core.gpu->captures->Capturing() ||
         std::ranges::any_of(core.options.streams, [&](Stream stream) {
           return gpu::IsCapturing(device, stream).value_or(false);
         });
}

}  // namespace

bool IsSecondHand(const absl::Status& status) {
  return status.GetPayload(kSecondHandPayload).has_value();
}

Session::Session(Core& core, std::string call, Kind kind, std::optional<absl::Duration> timeout)
    : core_(core),
      call_(std::move(call)),
      kind_(kind),
      deadline_(began_ + timeout.value_or(core.options.deadline)),
      work_deadline_(deadline_ - std::min((deadline_ - began_) / 8, absl::Milliseconds(500))) {
  refusal_ = Reworded(absl::StrCat(call_, " was refused: "), Admit(kind));
  if (!refusal_.ok() || kind == kAside) return;
  span_.emplace(*core.recorder, call_);
  if (may_use_bootstrap()) {
    for (const auto& work : std::exchange(core.deferred, {})) work();
  }
}

absl::Status Session::Admit(Kind kind) {
  if (getpid() != core_.process) {
    return absl::FailedPreconditionError(
        "the registry belongs to the parent of this forked process; use it only there");
  }
  if (kind == kAside) return absl::OkStatus();
  if (Resource::Releasing::here(&core_.ledger)) {
    return absl::FailedPreconditionError(
        "it is a lifecycle call inside a release callback; make it before or after the teardown");
  }
  if (kind == kAbort) {
    has_turn_ = core_.turn.Take(began_ + absl::Seconds(1), /*abort=*/true);
    if (!has_turn_) {
      // The call that has the turn may be inside a host collective, on its caller's own thread.
      for (const auto& communicator : Only<Communicator>(core_.ledger.Present())) {
        communicator->Fail(absl::AbortedError(
            absl::StrCat("\"", communicator->name(), "\" was stopped by ", call_)));
      }
      has_turn_ = core_.turn.Take(abort_deadline(), /*abort=*/true);
    }
    may_use_bootstrap_ = core_.bootstrap_thread_safe ||
                         (std::this_thread::get_id() == core_.creator && !InHostCollective(core_));
  } else {
    has_turn_ = core_.turn.Take(deadline_, /*abort=*/false);
  }
  if (!has_turn_) {
    return absl::DeadlineExceededError(
        "another thread's lifecycle call did not end in time; Dump shows which");
  }
  if (core_.exited && core_.gpu != nullptr) return TooLateForCuda();
  if (kind != kAbort && Capturing(core_)) {
    return absl::FailedPreconditionError(
        "a CUDA graph is being captured, which allocating or synchronizing would break; end the "
        "capture first, and call WarmUp before the next");
  }
  return absl::OkStatus();
}

Session::~Session() {
  SetAsideStuckJobs(absl::InfinitePast());
  meetings_.clear();
  span_.reset();
  if (has_turn_) core_.turn.Give();
}

absl::Time Session::abort_deadline() const {
  const absl::Time now = absl::Now();
  return std::clamp(deadline_ + kAbortEndsAfter, now + kShortestAbort, now + kLongestAbort);
}

absl::Status Session::interruption() const {
  if (ends_with_ != nullptr) COHORT_RETURN_IF_ERROR(ends_with_->Usable());
  return kind_ == kAbort ? absl::OkStatus() : core_.turn.interruption();
}

std::shared_ptr<Meeting> Session::Meet(const Members& members, std::string_view purpose) {
  std::shared_ptr<Meeting> meeting = Meeting::Next(core_.mailbox, purpose, members);
  Attend(meeting);
  return meeting;
}

void Session::Attend(const std::shared_ptr<Meeting>& meeting) {
  if (std::ranges::find(meetings_, meeting) != meetings_.end()) return;
  meeting->Attend(call_, /*exclusive=*/kind_ == kLifecycle);
  if (span_ && meetings_.empty()) span_->SetMeeting(meeting->id(), meeting->members());
  meetings_.push_back(meeting);
}

absl::Status Session::Step(std::string_view busy) {
  absl::Status status = meetings_.empty() ? absl::OkStatus() : core_.mailbox->Fetch();
  for (const auto& meeting : meetings_) {
    const MeetingKey key = meeting->key();
    meeting->Step(busy);
    if (span_ && meeting->key() != key) span_->SetMeeting(meeting->id(), meeting->members());
  }
  status.Update(interruption());
  return Reworded(absl::StrCat(call_, " ended on rank ", core_.info.rank, ": "), status);
}

absl::Status Session::ReasonToStop(std::string_view busy) const {
  for (const auto& meeting : meetings_) {
    if (!meeting->over().ok()) return SecondHand(meeting->over());
    if (meeting->alarmed()) {
      return SecondHand(absl::CancelledError(absl::StrCat("a peer gave up while it was ", busy)));
    }
  }
  if (absl::Now() < work_deadline_) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat("it was still ", busy, " at the deadline of ",
                                                  absl::FormatDuration(deadline_ - began_)));
}

Ballot Session::NewBallot() const {
  Ballot ballot(core_.info.rank);
  ballot.Require(Ballot::kCall, call_);
  return ballot;
}

// Rank A waits here for rank B, while B waits for A in another meeting: neither can ever go on.
void Session::BreakDeadlock(Meeting& meeting) {
  if (kind_ != kLifecycle || !meeting.assembling()) return;
  for (const Letter& letter : core_.mailbox->Waiting()) {
    const bool ours = std::ranges::any_of(
        meetings_, [&](const auto& one) { return one->key().channel == letter.key.channel; });
    if (ours || !meeting.members().Contains(letter.from)) continue;
    if (!rival_ || rival_->first != letter.key) rival_ = {letter.key, absl::Now()};
    if (absl::Now() - rival_->second < kPatience) return;
    const absl::Status conflict = absl::InvalidArgumentError(absl::StrCat(
        "ranks disagree: the call is ", call_, " over ", RanksText(meeting.members()), " on rank ",
        core_.info.rank, " but ", letter.call, letter.call == call_ ? " over other ranks" : "",
        " on rank ", letter.from, "; make the same calls in the same order"));
    meeting.LeaveWithRival(letter.key, conflict);
    return;
  }
}

absl::StatusOr<std::vector<Ballot>> Session::VoteIn(const Meetings& meetings, Ballot ballot,
                                                    const absl::Status& mine) {
  std::optional<Recorder::Span> span;
  if (span_) span.emplace(*core_.recorder, "vote");
  core_.mailbox->CountRound();
  ballot.Fail(
      mine, IsSecondHand(mine) ? std::numeric_limits<int64_t>::max() : absl::GetCurrentTimeNanos());
  for (const auto& meeting : meetings) {
    if (!mine.ok()) meeting->RaiseAlarm();
    meeting->StartVote(ballot.Encode());
  }
  const absl::Time summon_at = std::max(deadline_, absl::Now() + absl::Milliseconds(100));
  // An abort earlier in the call may have used up the time.
  const absl::Time give_up_at = std::min(summon_at + kGiveUpAfter, deadline_ + kAbortEndsAfter);
  absl::Time leave_at = absl::InfiniteFuture();
  for (Backoff backoff;; backoff.Pause()) {
    absl::Status broken = Step("");
    // Peers that have this rank's ballot go on into calls that block until it joins them, so an
    // interruption gives the result a moment to arrive.
    if (!broken.ok()) leave_at = std::min(leave_at, absl::Now() + kPatience);
    if (absl::Now() < leave_at) broken = absl::OkStatus();
    bool complete = true;
    for (const auto& meeting : meetings) {
      if (meeting->round_complete()) continue;
      complete = false;
      BreakDeadlock(*meeting);
      if (absl::Now() >= summon_at) meeting->Summon();
      if (absl::Now() >= give_up_at) meeting->GiveUp();
      broken.Update(meeting->over());
    }
    if (complete) break;
    if (broken.ok()) continue;
    for (const auto& meeting : meetings) meeting->Leave(broken);
    const bool adds = !mine.ok() && !IsSecondHand(mine) && mine != broken;
    return Reworded("", broken, adds ? absl::StrCat(". On this rank, ", mine.message()) : "");
  }
  std::vector<Ballot> results;
  absl::Status outcome;
  for (const auto& meeting : meetings) {
    results.push_back(Ballot::Decode(meeting->TakeResults()[0]));
    outcome.Update(results.back().Outcome(call_));
  }
  COHORT_RETURN_IF_ERROR(outcome);
  return results;
}

absl::StatusOr<Ballot> Session::Vote(const std::shared_ptr<Meeting>& meeting, Ballot ballot,
                                     const absl::Status& mine) {
  absl::StatusOr<std::vector<Ballot>> results = VoteIn({meeting}, std::move(ballot), mine);
  if (results.ok()) return std::move(results->front());
  if (span_) span_->SetOutcome(results.status());
  return results.status();
}

absl::Status Session::Vote(const Meetings& meetings, const absl::Status& mine) {
  if (meetings.empty()) return mine;
  const absl::Status status = VoteIn(meetings, NewBallot(), mine).status();
  if (span_ && !status.ok()) span_->SetOutcome(status);
  return status;
}

absl::StatusOr<std::vector<std::string>> Session::Gather(Meeting& meeting,
                                                         std::vector<Tally> tallies) {
  constexpr std::string_view kBusy = "waiting for the other members of its groups";
  const Recorder::Span span(*core_.recorder, "gather");
  core_.mailbox->CountRound();
  if (tallies.empty()) return std::vector<std::string>();
  meeting.StartGather(std::move(tallies));
  for (Backoff backoff;; backoff.Pause()) {
    COHORT_RETURN_IF_ERROR(Step(kBusy));
    if (meeting.round_complete()) return meeting.TakeResults();
    COHORT_RETURN_IF_ERROR(ReasonToStop(kBusy));
  }
}

std::shared_ptr<Job> Session::Start(std::string what, std::function<absl::Status()> work,
                                    bool touches_host) {
  const bool here = touches_host && !core_.bootstrap_thread_safe && may_use_bootstrap();
  return jobs_.emplace_back(StartJob(core_, core_.gpu, std::move(what), std::move(work),
                                     here ? Job::kOnThisThread : Job::kOnWorker));
}

absl::Status Session::Await(const Jobs& jobs) {
  while (true) {
    const uint64_t seen = core_.signal->count();
    std::vector<std::string_view> pending;
    for (const auto& job : jobs) {
      if (!job->done()) {
        pending.push_back(job->what());
      } else {
        COHORT_RETURN_IF_ERROR(job->status());
      }
    }
    if (pending.empty()) return absl::OkStatus();
    const std::string busy = absl::StrJoin(pending, ", ");
    COHORT_RETURN_IF_ERROR(Step(busy));
    COHORT_RETURN_IF_ERROR(ReasonToStop(busy));
    core_.signal->WaitPast(seen, absl::Now() + kMailboxPeriod);
  }
}

absl::Status Session::Await(std::string_view what, absl::FunctionRef<bool()> done) {
  while (true) {
    const uint64_t seen = core_.signal->count();
    if (done()) return absl::OkStatus();
    COHORT_RETURN_IF_ERROR(Step(what));
    COHORT_RETURN_IF_ERROR(ReasonToStop(what));
    core_.signal->WaitPast(seen, absl::Now() + kMailboxPeriod);
  }
}

absl::Status Session::Run(std::string what, std::function<absl::Status()> work, bool touches_host) {
  return Await({Start(std::move(what), std::move(work), touches_host)});
}

void Session::Disown(const std::shared_ptr<Job>& job) { std::erase(jobs_, job); }

void Session::SetAsideStuckJobs(absl::Time until) {
  for (const auto& job : std::exchange(jobs_, {})) {
    if (job->Wait(until)) continue;
    core_.ledger.AddLeftover("thread", job->what(),
                             absl::StrCat("it was stuck when ", call_, " returned"), nullptr, job);
  }
}

}  // namespace cohort::internal
