#include "pg/registry/faults.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "pg/coordination/errors.h"

namespace cohort::internal {
namespace {

bool MayHaveWork(const SharedCommunicator& shared) {
  const std::shared_ptr<Communicator> communicator = shared.communicator();
  return shared.on_gpu() && communicator != nullptr && communicator->live() &&
         (communicator->HasUnseenWork() || communicator->HasUnfinishedWork());
}

std::function<void()> RoundOf(const std::shared_ptr<Faults>& faults, void (Faults::*round)()) {
  return [weak = std::weak_ptr(faults), round] {
    if (const std::shared_ptr<Faults> held = weak.lock()) (*held.*round)();
  };
}

Event EventOfCall(std::string_view name, std::string_view group, const absl::Status& cause,
                  Instant began) {
  return {absl::Now(), std::string(name), std::string(group), AbsentRanks(cause),
          cause,       Now() - began};
}

Instant StoppedBy(const Deadline& deadline) {
  return std::min(deadline.vote(), Now() + timing::kLongestAbort);
}

}  // namespace

bool Faults::NeedsLookout(const Options& options, const Transport& transport) {
  return (options.watch_ranks || !options.dump_folder.empty()) && transport.thread_safe();
}

Faults::Faults(CallGate& gate, Ledger& ledger, std::shared_ptr<Mailbox> mailbox,
               const Backends& backends, GroupTable& table, Releaser& releaser,
               std::shared_ptr<Fence> fence, std::shared_ptr<const FlightRecorder> recorder,
               const Options& options)
    : gate_(gate),
      ledger_(ledger),
      mailbox_(std::move(mailbox)),
      roster_(mailbox_->roster()),
      backends_(backends),
      table_(table),
      releaser_(releaser),
      fence_(std::move(fence)),
      recorder_(std::move(recorder)),
      options_(options),
      herald_(options) {}

absl::Status Faults::StartLookout(const std::shared_ptr<Faults>& self) {
  if (lookout_thread_ != nullptr || !NeedsLookout(options_, *mailbox_->transport())) {
    return absl::OkStatus();
  }
  mailbox_->transport()->InBackground([] {});  // While the layer underneath is surely up.
  {
    const MutexLock lock(mutex_);
    lookout_.emplace(*mailbox_, options_.watch_ranks, Now());
  }
  const absl::Duration period =
      options_.watch_ranks ? timing::kWatchingPeriod : timing::kListeningPeriod;
  COHORT_ASSIGN_OR_RETURN(lookout_thread_,
                          Patrol::Start("looking out", period, RoundOf(self, &Faults::LookOut)));
  return absl::OkStatus();
}

absl::Status Faults::Start(const std::shared_ptr<Faults>& self) {
  told_of_ = roster_.count();
  COHORT_RETURN_IF_ERROR(StartLookout(self));
  if (backends_.primary()->device() == nullptr && lookout_thread_ == nullptr) {
    return absl::OkStatus();
  }
  const absl::Duration period =
      std::clamp(*options_.collective_deadline / 20, timing::kShortestPatrol,
                 options_.watch_ranks ? timing::kWatchingPeriod : timing::kLongestPatrol);
  COHORT_ASSIGN_OR_RETURN(watchdog_,
                          Patrol::Start("watching", period, RoundOf(self, &Faults::Watch)));
  return absl::OkStatus();
}

void Faults::StopWatchdog(const Deadline& deadline) {
  if (watchdog_ != nullptr) watchdog_->Stop(StoppedBy(deadline));
}

void Faults::Stop(const Deadline& deadline) {
  if (lookout_thread_ != nullptr) lookout_thread_->Stop(Now() + timing::kWorkWindsUp);
  SayGoodbye();
  herald_.Close(std::min(deadline.abort(), Now() + timing::kLongestCallbackInAbort));
}

void Faults::SayGoodbye() {
  const std::shared_ptr<Transport> transport = mailbox_->transport();
  const MutexLock lock(mutex_);
  if (!lookout_ || transport == nullptr) return;
  const int rank = mailbox_->rank();
  const bool was_in = roster_.present().Contains(rank) || roster_.IsGone(rank);
  if (options_.watch_ranks && was_in && !roster_.lost().Contains(rank)) {
    roster_.Dismiss(rank, Now());
    if (!options_.secret.empty() && !std::exchange(signed_out_, true)) {
      transport->SignOut(roster_.never_lost());
    }
  }
  transport->InBackground([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { lookout_->Step(Now()); });
}

absl::Status Faults::link() const {
  const MutexLock lock(mutex_);
  return link_;
}

void Faults::LookOut() {
  const std::shared_ptr<Transport> transport = mailbox_->transport();
  const MutexLock lock(mutex_);
  if (transport == nullptr || !link_.ok()) return;
  transport->InBackground([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    // A rank that watches also answers roll calls, so that none names it.
    link_ =
        options_.watch_ranks ? mailbox_->Fetch("another call, or its own code") : mailbox_->Skim();
    lookout_->Step(Now());
  });
  const Instant now = Now();
  const int64_t age = roster_.count().age;
  if (std::exchange(age_, age) != age) aged_at_ = now;
  if (now - aged_at_ < 2 * timing::kSilence) FailBereaved(now);
}

void Faults::FailBereaved(Instant now) {
  for (const auto& communicator : ledger_.Present<Communicator>()) {
    const absl::Status gone = roster_.Obstacle(communicator->spec().members, /*heed=*/false, now);
    if (gone.ok()) continue;
    // A peer may well end its registry while this rank still frees its part.
    const Members absent = AbsentRanks(gone);
    if (!communicator->live() && !AnyAmong(absent, roster_.lost())) continue;
    communicator->Fail(Annotate(absl::StrCat("\"", communicator->name(), "\" has failed: "), gone));
  }
}

void Faults::Watch() {
  TellOfRanks();
  if (roster_.faults() > dumped_for_) Dump(/*tell_peers=*/false);
  // Ranks that wait for one that is in Recover must be let go, or they would never come.
  if (const int64_t summons = roster_.summoned();
      *roster_.halted() && !handed_over_ && std::exchange(stalled_for_, summons) != summons) {
    FailStalled(Roster::Halted());
  }
  backends_.primary()
      ->OnDevice([&] {
        CheckCommunicators();
        return absl::OkStatus();
      })
      .IgnoreError();
  if (to_contain_ && !handed_over_) ContainSoon();
  herald_.Sweep();
}

void Faults::CheckCommunicators() {
  for (const auto& communicator : ledger_.Live<Communicator>()) {
    const absl::Status found = communicator->Check(Now());
    if (found.ok() || !communicator->live()) continue;
    const absl::Status fault = Annotate(absl::StrCat("on rank ", mailbox_->rank(), ", "), found);
    communicator->Fail(fault);
    TellOfFault(*communicator);
    to_contain_ = options_.contain_faults;
    CatchingExceptions([&] {
      if (options_.on_fault) options_.on_fault(fault);
      if (!options_.on_fault && !options_.contain_faults) AbortAll(fault);
      return absl::OkStatus();
    }).IgnoreError();
  }
}

void Faults::AbortAll(const absl::Status& fault) {
  const auto call = gate_.Begin("the watchdog", {Now(), options_.deadline}, Call::kAbort, fault);
  if (!call.ok()) return;
  releaser_.KeepUnreported(releaser_.Run(**call, {.claimed = ledger_.ClaimAll(), .forced = fault}));
}

// It gives up soon, for the turn and for the abort, so that later faults are not missed.
void Faults::ContainSoon() {
  const auto call = gate_.Begin("the watchdog", {Now(), 2 * timing::kMakeWay}, Call::kContain);
  if (call.ok()) Contain(**call, {}, absl::OkStatus());
}

Report Faults::Contain(Call& call, Resources roots, absl::Status cause) {
  containing_ = true;
  const absl::Cleanup done = [&] { containing_ = false; };
  to_contain_ = false;
  const auto failed = [&] {
    SharedList list = table_.shared();
    std::erase_if(list, [](const auto& one) { return !one->failed(); });
    return list;
  };
  SharedList busy = failed();
  backends_.primary()
      ->OnDevice([&] {
        std::erase_if(busy, [](const auto& one) { return !MayHaveWork(*one); });
        return absl::OkStatus();
      })
      .IgnoreError();
  if (busy.empty() && roots.empty()) return {};
  const bool unasked = roots.empty();
  NoteDisturbance();
  const auto raise_fence = [&](const SharedCommunicator& shared) {
    const std::shared_ptr<Communicator> communicator = shared.communicator();
    cause.Update(communicator->failure());
    const bool asked_for = std::ranges::count(roots, &shared, &std::shared_ptr<Resource>::get) > 0;
    if (fence_ != nullptr && !asked_for) fence_->Raise(&shared, communicator->origin(), cause);
  };
  for (const auto& shared : busy) raise_fence(*shared);
  FailStalled(
      Annotate("its work may be queued behind, or wait for, work that has failed: ", cause));

  const SharedList doomed = failed();
  for (const auto& shared : doomed) TellOfFault(*shared->communicator());
  const Resources claimed = ledger_.Claim(Joined(std::move(roots), doomed));
  // What is left of the layout works on, but can no longer be released in good order.
  const auto of_layout = [](const auto& group) { return group->origin == GroupState::kLayout; };
  if (const auto scope = table_.layout();
      scope != nullptr && std::ranges::any_of(Only<GroupState>(claimed), of_layout)) {
    call.WithBootstrap([farewell = scope->farewell, cause] { farewell->Leave(cause); });
  }
  const Releaser::Order order = {.claimed = claimed, .forced = cause};
  if (!unasked) return releaser_.Run(call, order);
  // A caller that has its error at once can summon its peers, whose aborts then run beside this
  // one.
  releaser_.AbortInBackground(call, order);
  return {};
}

void Faults::FailStalled(const absl::Status& cause) {
  Communicators waiting = ledger_.Live<Communicator>();
  backends_.primary()
      ->OnDevice([&] {
        const Instant until = Now() + timing::kStalledWork;
        for (Backoff backoff; !waiting.empty() && Now() < until; backoff.Pause()) {
          std::erase_if(waiting, [&](const auto& one) {
            if (one->HasUnseenWork()) one->Fail(cause);
            return one->Drained().value_or(true);
          });
        }
        return absl::OkStatus();
      })
      .IgnoreError();
  for (const auto& one : waiting) {
    if (one->live()) one->Fail(cause);
  }
}

void Faults::BeforeTelling(const GroupState& group) {
  const std::shared_ptr<Communicator> communicator = group.shared->communicator();
  const bool failed = communicator && communicator->live() && !communicator->failure().ok();
  if (failed) TellOfFault(*communicator);
  if (fence_ == nullptr) return;
  if ((failed || containing_) && !handed_over_) ContainSoon();
  fence_->Lower(group.shared.get());
}

void Faults::Recovered() {
  disturbed_ = false;
  if (fence_ != nullptr) fence_->LowerAll();
}

void Faults::TellOfFault(Communicator& communicator) {
  NoteDisturbance();
  if (!communicator.FirstToTell()) return;
  const absl::Status cause = communicator.failure();
  if (!IsUpheaval(cause)) Dump(/*tell_peers=*/true);
  herald_.TellSoon({.time = absl::Now(),
                    .name = "fault",
                    .group = communicator.name(),
                    .ranks = AbsentRanks(cause),
                    .cause = cause});
}

void Faults::TellOfRanks() {
  const Roster::Count count = roster_.count();
  if (count.age == told_of_.age) return;
  const Members before = std::exchange(told_of_, count).present;
  const Members gone = Without(before, count.present);
  const Members lost = Among(gone, roster_.lost());
  const Members left = Without(gone, lost);
  if (!lost.empty()) Dump(/*tell_peers=*/false);
  for (const auto& [name, ranks] : {std::pair("joined", Without(count.present, before)),
                                    std::pair("left", left), std::pair("lost", lost)}) {
    if (ranks.empty()) continue;
    const absl::Status cause = ranks == lost ? LossOf(lost) : absl::OkStatus();
    herald_.TellSoon({.time = absl::Now(), .name = name, .ranks = ranks, .cause = cause});
  }
}

void Faults::TellOfCall(std::string_view name, std::string_view group, const absl::Status& cause,
                        Instant began) {
  if (gate_.in_forked_child()) return;
  if (absl::IsDeadlineExceeded(cause)) Dump(/*tell_peers=*/true);
  if (herald_.tells()) herald_.Tell(EventOfCall(name, group, cause, began));
}

// The caller is in a collective, where its own code should not run.
void Faults::TellOfFirstUse(std::string_view group, const absl::Status& cause, Instant began) {
  if (absl::IsDeadlineExceeded(cause)) Dump(/*tell_peers=*/true);
  herald_.TellSoon(EventOfCall("first use", group, cause, began));
}

void Faults::Dump(bool tell_peers) {
  if (tell_peers && herald_.dumps()) roster_.NoteFault();
  dumped_for_ = roster_.faults();
  if (!herald_.dumps()) return;
  herald_.WriteDump(mailbox_->rank(), recorder_->Dump(mailbox_->rank(), table_.size()));
}

}  // namespace cohort::internal
