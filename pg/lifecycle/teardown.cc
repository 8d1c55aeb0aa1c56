#include "pg/lifecycle/teardown.h"

#include <algorithm>
#include <map>
#include <set>

#include "pg/coordination/errors.h"
#include "pg/lifecycle/drain.h"
#include "pg/lifecycle/entries.h"

namespace cohort::internal {
namespace {

Communicators InUseBy(const Ledger& ledger, const Resources& claimed) {
  Communicators used = Only<Communicator>(claimed);
  std::set seen(used.begin(), used.end());
  for (const auto& resource : claimed) {
    for (const auto& group : Only<GroupState>(Joined({resource}, ledger.NeedsOf(*resource)))) {
      const std::shared_ptr<Communicator> communicator = group->shared->communicator();
      if (communicator != nullptr && seen.insert(communicator).second) used.push_back(communicator);
    }
  }
  return used;
}

// A rank that knows of a failure need not wait for a vote. One that ran out of time, or was only
// told to stop, needs the vote to learn who is behind it.
//
// A child's connections outlive it, so the vote also sees that nothing is left in those of
// `ending`.
absl::Status Agree(Call& call, const RendezvousList& where, const absl::Status& mine,
                   const Communicators& ending = {}) {
  constexpr char kKey[] = "in step";
  if (!mine.ok() && !IsSecondHand(mine) && Now() < call.deadline().work()) {
    return Annotate(absl::StrCat("on rank ", call.rank(), ", "), mine);
  }
  if (where.empty()) return mine;
  std::vector ballots(where.size(), call.NewBallot());
  for (const auto& one : ending) {
    for (size_t i = 0; one->parent() != nullptr && i < where.size(); ++i) {
      if (AllAmong(one->spec().members, where[i]->members())) PledgeInStep(*one, kKey, ballots[i]);
    }
  }
  COHORT_ASSIGN_OR_RETURN(ballots, call.VoteIn(where, std::move(ballots), mine));
  if (std::ranges::all_of(ballots, [&](const Ballot& all) { return all.Balanced(kKey); })) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "a warm group has a send that was never received, or a collective that not all members made; "
      "its data would reach a later group, so the warm lanes are aborted");
}

// A family shares NCCL's streams and proxy, so its members go one at a time, in an order that all
// ranks share.
absl::Status Finalize(Call& call, const Communicators& communicators) {
  std::vector<Communicators> families;
  std::map<const Communicator*, size_t> by_head;
  for (const auto& one : communicators) {
    if (!one->needs_finalize()) continue;
    const Communicator* const head = one->parent() ? one->parent() : one.get();
    const auto [at, is_new] = by_head.try_emplace(head, families.size());
    (is_new ? families.emplace_back() : families[at->second]).push_back(one);
  }
  Works works;
  for (Communicators& family : families) {
    std::ranges::sort(family, {}, [](const auto& one) { return one->spec().id; });
    const auto finalize = [family] {
      for (const auto& one : family) COHORT_RETURN_IF_ERROR(one->Finalize());
      return absl::OkStatus();
    };
    works.push_back(call.Start(absl::StrCat("finalizing \"", family[0]->name(), "\"",
                                            family.size() > 1 ? " and its family" : ""),
                               finalize, WorkerPool::kInTurn));
  }
  absl::Status status = call.Await(works);
  if (!absl::IsDeadlineExceeded(status) ||
      std::ranges::none_of(communicators, &Communicator::exposed)) {
    return status;
  }
  return Annotate("", status,
                  absl::StrCat(". If a CUDA graph captured a raw handle, ", kGraphAdvice));
}

// As when a member is found to be lost while the communicator is being destroyed.
bool HasFailed(const std::shared_ptr<Resource>& resource) {
  return resource->Is<Communicator>() && !static_cast<Communicator&>(*resource).failure().ok();
}

void AddResidue(Ledger& ledger, const Resource& resource) {
  if (std::optional<Leftover> residue = resource.Residue()) ledger.AddLeftover(*std::move(residue));
}

}  // namespace

Teardown::Teardown(Call& call, const Options& options, const Resources& claimed)
    : ledger_(call.ledger().shared_from_this()),
      turn_(call.turn()),
      call_(call.name()),
      executor_(call.executor()),
      in_use_(InUseBy(*ledger_, claimed)) {
  if (options.nvls.verify) report_.verified = executor_.backend->Verifiable();
  Add(claimed);
}

void Teardown::Add(const Resources& claimed) {
  mpi_in_use_.reset();
  for (const auto& resource : claimed) {
    stages_[resource->policy().stage].push_back({resource, ledger_->Describe(*resource).groups});
  }
}

std::vector<Teardown::Item*> Teardown::Of(Stage stage) {
  std::vector<Item*> items;
  for (auto item = stages_[stage].rbegin(); item != stages_[stage].rend(); ++item) {
    if (item->resource != nullptr) items.push_back(&*item);
  }
  return items;
}

Resources Teardown::Left() const {
  Resources left;
  for (const auto& stage : stages_) {
    for (const Item& item : stage) {
      if (item.resource != nullptr) left.push_back(item.resource);
    }
  }
  return left;
}

RendezvousList Teardown::WithFarewells(RendezvousList where) const {
  for (const auto& scope : Only<Scope>(Left())) where.push_back(scope->farewell);
  return where;
}

// Below MPI_THREAD_MULTIPLE, what may call MPI stays on the caller's thread while there are host
// groups for it to use.
WorkerPool::Where Teardown::WhereFor(Call& call, const Resource& resource) {
  if (call.workers_may_use_bootstrap() || !call.may_use_bootstrap() ||
      !resource.policy().may_call_mpi) {
    return WorkerPool::kInTurn;
  }
  if (!mpi_in_use_) {
    const auto calls_mpi = [](const auto& one) { return one->policy().may_call_mpi; };
    mpi_in_use_ = std::ranges::any_of(Only<Communicator>(Left()), calls_mpi) ||
                  ledger_->Newest<Communicator>(Communicator::kCallsMpiKey) != nullptr;
  }
  return *mpi_in_use_ ? WorkerPool::kOnThisThread : WorkerPool::kInTurn;
}

Work& Teardown::Start(Item& item, WorkerPool::Where where, Task task) {
  if (item.work != nullptr) return *item.work;
  const std::shared_ptr<Resource>& resource = item.resource;
  if (task == nullptr) {
    task = [resource, ledger = ledger_.get(), forced = !report_.forced.ok()] {
      const Resource::Releasing releasing(ledger);
      return resource->Release(forced);
    };
  }
  item.work =
      executor_.Start(absl::StrCat("releasing ", resource->kind(), " \"", resource->name(), "\""),
                      std::move(task), where);
  return *item.work;
}

void Teardown::Finish(Stage stage, Instant until) {
  const Instant blocked_until = Now() + timing::kGraphPatience;
  for (Item* item : Of(stage)) {
    if (item->work == nullptr) continue;
    while (!item->work->Wait(std::min(until, Now() + timing::kReleasePeriod))) {
      const Instant now = Now();
      if (report_.forced.ok() && (!turn_->interruption().ok() || HasFailed(item->resource))) {
        until = std::min(until, now + timing::kInterruptedPatience);
      }
      if (now >= until || (now >= blocked_until && item->resource->Blocked())) break;
    }
    Settle(*item);
  }
}

void Teardown::Settle(Item& item) {
  const std::shared_ptr<Resource> held = item.resource;
  Resource& resource = *held;
  const std::shared_ptr<Work> work = item.work;
  const bool never_began = !executor_.pool.shortage().ok() && work->Withdraw();
  const bool done = work->done();
  const absl::Status status = done ? work->status() : absl::OkStatus();
  report_.error.Update(Annotate(absl::StrCat(work->what(), ": "), status));
  if (never_began || (absl::IsResourceExhausted(status) && resource.policy().repeatable)) {
    return Record(item, ledger_->MarkForRetry(resource, status.message(), call_));
  }
  if (nvls::SlotHolder* holder = resource.slot_holder()) {
    RecordLoss(resource, holder->AuditRelease(resource.name(), /*freed=*/done && status.ok()));
  }
  if (!done) {
    AddResidue(*ledger_, resource);  // It stays even if the thread gets on and this entry goes.
    return Record(
        item, ledger_->MarkStranded(
                  resource, resource.WhyStuck() + ". It is freed if its thread ever gets on", call_,
                  work));
  }
  if (!status.ok() && !resource.policy().gone_after_error) {
    return Record(item, ledger_->MarkStranded(resource, std::string(status.message()), call_));
  }
  Report::Item line = ledger_->Remove(resource, outcome(), call_);
  if (!status.ok()) line.detail = status.message();
  Record(item, std::move(line));
  AddResidue(*ledger_, resource);
}

void Teardown::Record(Item& item, Report::Item line) {
  line.groups = std::move(item.groups);
  if (!line.kind.empty()) report_.items.push_back(std::move(line));
  item = {};
}

void Teardown::RecordLoss(Resource& resource, const nvls::SlotHolder::Audit& audit) {
  if (report_.verified) report_.verified->Update(audit.unchecked);
  if (audit.loss.slots == 0) return;
  ledger_->AddLeftover({.kind = "multicast-slot",
                        .name = resource.name(),
                        .detail = audit.loss.why,
                        .lease = {audit.loss.slots, resource.slot_holder()->local_members()}});
}

Report::Outcome Teardown::outcome() const {
  return report_.forced.ok() ? Report::kReleased : Report::kAborted;
}

absl::Status Teardown::GoInGoodOrder(Call& call, const RendezvousList& where) {
  const RendezvousList everywhere = WithFarewells(where);
  for (const auto& rendezvous : everywhere) call.Attend(rendezvous);
  const Resources left = Left();
  const Communicators communicators = Only<Communicator>(left);
  for (const auto& communicator : communicators) {
    if (communicator->policy().may_call_mpi) communicator->Hurry(call.deadline().work());
  }

  const auto drains_device = [](const auto& resource) { return resource->policy().drains_device; };
  absl::Status status = Drain(call, in_use_, std::ranges::any_of(left, drains_device));
  const std::vector<Item*> dependents = Of(ReleasePolicy::kDependent);
  for (Item* item : dependents) {
    if (!status.ok()) break;
    const Work& work = Start(*item, WhereFor(call, *item->resource));
    status = call.Await(work.what(), [&] { return work.done(); });
    if (status.ok()) Settle(*item);
  }
  // Callbacks may have queued more work.
  if (status.ok() && !dependents.empty()) status = Drain(call, communicators);
  if (status.ok()) status = CheckNoGraphs(call, communicators);
  status = Agree(call, everywhere, status, communicators);
  if (status.ok()) status = Agree(call, everywhere, Finalize(call, communicators));
  call.Forget(everywhere);
  COHORT_RETURN_IF_ERROR(status);

  for (Item* item : Of(ReleasePolicy::kCommunicator)) {
    if (item->resource->policy().may_call_mpi) Start(*item, WhereFor(call, *item->resource));
  }
  Finish(ReleasePolicy::kCommunicator, call.abort_deadline());
  return absl::OkStatus();
}

void Teardown::Free(Instant until) {
  for (const Stage stage : {ReleasePolicy::kCommunicator, ReleasePolicy::kMemory}) {
    for (Item* item : Of(stage)) Start(*item);
    Finish(stage, until);
    // Stuck communicators may have used up the time, and memory takes little.
    until = std::max(until, Now() + timing::kReleasePeriod);
  }
}

void Teardown::StartAbort(Call& call, Item& item, const std::shared_ptr<Signal>& may_free) {
  const auto communicator = std::static_pointer_cast<Communicator>(item.resource);
  executor_.recorder->KeepFailed(communicator->history());
  const auto abort = [communicator, may_free] { return communicator->Abort(*may_free); };
  if (!communicator->policy().may_call_mpi) {
    Start(item, WorkerPool::kAtOnce, abort);
  } else if (call.may_use_bootstrap()) {
    Start(item, WhereFor(call, *communicator), abort);
  } else {
    Record(item, ledger_->MarkStranded(
                     *communicator,
                     "this thread may not call MPI; the next lifecycle call frees it", call_));
    call.WithBootstrap([ledger = ledger_, communicator, abort] {
      if (!abort().ok()) return;
      ledger->Remove(*communicator, Report::kAborted, "Abort");
      AddResidue(*ledger, *communicator);
    });
  }
}

void Teardown::GoByForce(Call& call, const Options& options, const RendezvousList& where,
                         const absl::Status& cause, bool free_later) {
  report_.forced = cause;
  const Instant until = call.BeginAbort();
  const auto share_of_time = [&](int parts) {
    return Now() + std::min((until - Now()) / parts, timing::kLongestCallbackInAbort);
  };
  call.WithBootstrap([everywhere = WithFarewells(where), cause] {
    for (const auto& rendezvous : everywhere) rendezvous->Leave(cause);
  });
  WarnPeers(call, Left(), share_of_time(5));
  WarnOfAbort(call, options, Left(), cause, share_of_time(3));

  const Instant in_order_until = share_of_time(5);
  const Communicators communicators = Only<Communicator>(Left());
  const auto fail = [&](Communicator& communicator) {
    communicator.Fail(absl::AbortedError(
        absl::StrCat("\"", communicator.name(), "\" was aborted: ", cause.message())));
  };
  // A callback may run on this very thread, or on one that must keep out of MPI.
  for (const auto& communicator : communicators) {
    if (!communicator->policy().may_call_mpi) continue;
    call.may_use_bootstrap() ? communicator->Hurry(in_order_until) : fail(*communicator);
  }
  for (Item* item : Of(ReleasePolicy::kDependent)) {
    if (item->resource->policy().used_by_kernels) continue;
    if (!Start(*item, WhereFor(call, *item->resource)).Wait(in_order_until)) break;
    Settle(*item);
  }

  // All at once: a kernel of one communicator may be queued behind a stuck kernel of another.
  const auto may_free = std::make_shared<Signal>();
  for (const auto& communicator : communicators) fail(*communicator);
  for (Item* item : Of(ReleasePolicy::kCommunicator)) StartAbort(call, *item, may_free);
  for (Item* item : Of(ReleasePolicy::kDependent)) {
    Start(*item, WhereFor(call, *item->resource)).Wait(share_of_time(5));
    Settle(*item);
  }
  may_free->Notify();
  const auto calls_mpi = [](const auto& one) { return one->policy().may_call_mpi; };
  if (!free_later || std::ranges::any_of(communicators, calls_mpi)) Free(until);
  const Instant latest = call.may_use_bootstrap() ? until : Instant::Never();
  call.WithBootstrap([communicators, latest] {
    const Instant linger_until = std::min(latest, Now() + timing::kPeersAbort);
    for (const auto& communicator : communicators) communicator->AwaitResidue(linger_until);
  });
  call.StrandStuckWork(std::min(until, Now() + timing::kWorkWindsUp));
}

void Teardown::EndHandles() {
  const std::string ended_by =
      report_.forced.ok() ? call_ : absl::StrCat(call_, " (", report_.forced.message(), ")");
  for (Item* item : Of(ReleasePolicy::kHandle)) {
    const std::shared_ptr<Resource> handle = item->resource;
    Record(*item, ledger_->Remove(*handle, outcome(), ended_by));
    handle->Release(!report_.forced.ok()).IgnoreError();
  }
}

void Teardown::AuditSurvivors() {
  for (const auto& communicator : in_use_) {
    nvls::SlotHolder* const holder = communicator->slot_holder();
    if (!communicator->live() || holder == nullptr || holder->account() == nullptr) continue;
    const int slots = ledger_->SlotsOf(*communicator);
    // NCCL binds buffers for graphs unasked, and gives them back when it sees fit.
    if (slots == 0 || communicator->ever_captured() || !communicator->failure().ok()) continue;
    // Each registration that is left may be bound.
    const int registrations = static_cast<int>(ledger_->UsersOf(*communicator).size());
    RecordLoss(*communicator, holder->AuditSurplus(communicator->name(), slots + registrations));
  }
}

}  // namespace cohort::internal
