// The order of a teardown, in full:
//
//   In good order                                By force, from any failure or timeout on the left
//   1. Claiming has refused new work.
//   2. Wait for queued work.                     1. Tell the peers.
//   3. Release dependents, newest first.         2. Release dependents, for a short while.
//   4. Vote: are all here, and sound?            3. Stop all communicators at once.
//   5. Finalize all communicators.               4. Release the dependents that are left.
//   6. Vote: have all finalized?                 5. Free all communicators at once.
//   7. Destroy all communicators at once.
//   8. Free memory. Then let handles go stale.   6. The same.
//
// NCCL's destroy waits for peers to finalize and cannot be aborted, so it begins only after the
// second vote. Whatever is not done in time is set aside with its thread, and reported.
#include "pg/core/teardown.h"

#include <algorithm>
#include <map>

#include "pg/core/errors.h"
#include "pg/core/nccl_communicator.h"

namespace cohort::internal {
namespace {

using Stage = Resource::Stage;
using Communicators = std::vector<std::shared_ptr<Communicator>>;

// CUDA reports a graph's end a moment late, and NCCL frees nothing while one lives.
constexpr absl::Duration kGraphPatience = absl::Seconds(1);
// How long a destroy that has begun may hold up an Abort.
constexpr absl::Duration kInterruptedPatience = absl::Milliseconds(1500);

constexpr std::string_view kGraphAdvice =
    "destroy the graph and its executables first, or hand them to AttachGraph";

bool OnHost(const Communicator& communicator) {
  return communicator.spec().backend == Backend::kHost;
}

// The claimed entries, their release jobs and the report. It needs no session, so that a
// background thread can finish it.
class Walk {
 public:
  Walk(Core& core, std::string call, Resources claimed)
      : core_(core.shared_from_this()),
        gpu_(core.gpu),
        call_(std::move(call)),
        left_(std::move(claimed)) {
    // A communicator's line names its groups, which may be gone by the time it is.
    for (const auto& communicator : Only<Communicator>(left_)) {
      groups_[communicator.get()] = core.ledger.Describe(*communicator).groups;
    }
  }

  Report& report() { return report_; }
  const Resources& left() const { return left_; }
  void Add(const Resources& more) { left_.insert(left_.end(), more.begin(), more.end()); }

  // What is left of a stage, newest first.
  Resources Of(Stage stage) const {
    Resources some;
    std::copy_if(left_.rbegin(), left_.rend(), std::back_inserter(some),
                 [&](const auto& resource) { return resource->stage() == stage; });
    return some;
  }

  // Starts a resource's release, unless it has been started.
  const std::shared_ptr<Job>& Start(const std::shared_ptr<Resource>& resource,
                                    Job::Where where = Job::kOnWorker,
                                    std::function<absl::Status()> work = nullptr) {
    std::shared_ptr<Job>& job = jobs_[resource.get()];
    if (job != nullptr) return job;
    if (work == nullptr) {
      work = [resource, ledger = &core_->ledger, forced = !report_.forced.ok()] {
        const Resource::Releasing releasing(ledger);
        return resource->Release(forced);
      };
    }
    const std::string what =
        absl::StrCat("releasing ", resource->kind(), " \"", resource->name(), "\"");
    return job = StartJob(*core_, gpu_, what, std::move(work), where);
  }

  // Ends a resource's claim by the state of its job.
  void Settle(const std::shared_ptr<Resource>& resource) {
    const std::shared_ptr<Job> job = jobs_.extract(resource.get()).mapped();
    const auto* communicator = dynamic_cast<const Communicator*>(resource.get());
    if (!job->done()) {
      // What NCCL keeps stays even if the thread gets on and this entry goes.
      if (communicator != nullptr && !OnHost(*communicator)) {
        if (const auto residue = communicator->Residue()) {
          core_->ledger.AddLeftover(residue->first, resource->name(), residue->second);
        }
      }
      return Record(resource,
                    core_->ledger.SetAside(*resource, WhyStuck(communicator), call_, job));
    }
    const absl::Status status = Reworded(absl::StrCat(job->what(), ": "), job->status());
    report_.error.Update(status);
    // A callback that fails has still run; anything else that fails is still held.
    if (!status.ok() && resource->kind() != "callback") {
      return Record(resource,
                    core_->ledger.SetAside(*resource, std::string(job->status().message()), call_));
    }
    Report::Item item = core_->ledger.Remove(*resource, outcome(), call_);
    if (!status.ok()) item.detail = job->status().message();
    Record(resource, std::move(item));
    if (const auto residue = communicator ? communicator->Residue() : std::nullopt) {
      core_->ledger.AddLeftover(residue->first, resource->name(), residue->second);
    }
  }

  void Defer(const std::shared_ptr<Resource>& resource, std::string why) {
    Record(resource, core_->ledger.SetAside(*resource, std::move(why), call_));
  }

  // Waits for the started jobs of a stage, and settles them.
  void Finish(Stage stage, absl::Time until, bool interruptible) {
    const absl::Time graphs_until = absl::Now() + kGraphPatience;
    for (const auto& resource : Of(stage)) {
      if (!jobs_.contains(resource.get())) continue;
      const auto* communicator = dynamic_cast<const Communicator*>(resource.get());
      while (!jobs_[resource.get()]->Wait(std::min(until, absl::Now() + absl::Milliseconds(50)))) {
        const absl::Time now = absl::Now();
        if (interruptible && !core_->turn.interruption().ok()) {
          until = std::min(until, now + kInterruptedPatience);
        }
        if (now >= until) break;
        if (communicator && communicator->LiveGraphs() > 0 && now >= graphs_until) break;
      }
      Settle(resource);
    }
  }

  // Steps 7 and 8, but for the handles.
  void Free(absl::Time until) {
    for (const auto& communicator : Of(Stage::kCommunicator)) Start(communicator);
    Finish(Stage::kCommunicator, until, /*interruptible=*/true);
    FreeMemory(until, /*interruptible=*/true);
  }

  void FreeMemory(absl::Time until, bool interruptible) {
    for (const auto& memory : Of(Stage::kMemory)) Start(memory);
    // Stuck communicators may have used up the time, and memory takes little.
    Finish(Stage::kMemory, std::max(until, absl::Now() + absl::Milliseconds(50)), interruptible);
  }

  void EndNames() {
    for (const auto& name : Of(Stage::kName)) {
      Record(name, core_->ledger.Remove(*name, outcome(), EndedBy()));
      name->Release(!report_.forced.ok()).IgnoreError();
    }
  }

 private:
  Report::Outcome outcome() const {
    return report_.forced.ok() ? Report::kReleased : Report::kAborted;
  }

  std::string EndedBy() const {
    return report_.forced.ok() ? call_ : absl::StrCat(call_, " (", report_.forced.message(), ")");
  }

  static std::string WhyStuck(const Communicator* communicator) {
    constexpr std::string_view kLater = ". It is freed if its thread ever gets on";
    if (communicator == nullptr) return absl::StrCat("its release did not end in time", kLater);
    if (communicator->LiveGraphs() > 0) {
      return absl::StrCat("a CUDA graph that captured it still exists; ", kGraphAdvice, kLater);
    }
    return absl::StrCat("its release did not end in time: a thread is stuck in a call on it, or ",
                        communicator->exposed()
                            ? absl::StrCat("a CUDA graph captured its raw handle; ", kGraphAdvice)
                            : "a peer or the GPU is frozen",
                        kLater);
  }

  void Record(const std::shared_ptr<Resource>& resource, Report::Item item) {
    if (const auto groups = groups_.find(resource.get()); groups != groups_.end()) {
      item.groups = groups->second;
    }
    if (!item.kind.empty()) report_.items.push_back(std::move(item));
    std::erase(left_, resource);
  }

  const std::shared_ptr<Core> core_;
  const std::shared_ptr<Gpu> gpu_;
  const std::string call_;
  Resources left_;
  std::map<const Resource*, std::shared_ptr<Job>> jobs_;
  std::map<const Resource*, std::vector<std::string>> groups_;
  Report report_;
};

// Below MPI_THREAD_MULTIPLE, what may call MPI stays on the caller's thread.
Job::Where WhereFor(Session& session, const Resource& resource) {
  const Core& core = session.core();
  if (core.bootstrap_thread_safe || !session.may_use_bootstrap()) return Job::kOnWorker;
  bool calls_mpi = false;
  if (const auto* communicator = dynamic_cast<const Communicator*>(&resource)) {
    calls_mpi = OnHost(*communicator);
  } else if (resource.kind() == "callback") {
    calls_mpi = std::ranges::any_of(Only<Communicator>(core.ledger.Present()),
                                    [](const auto& one) { return OnHost(*one); });
  }
  return calls_mpi ? Job::kOnThisThread : Job::kOnWorker;
}

// The communicators on which work may touch what is claimed.
Communicators InUseBy(const Ledger& ledger, const Resources& claimed) {
  Communicators used = Only<Communicator>(claimed);
  for (const auto& resource : claimed) {
    Resources related = ledger.NeedsOf(*resource);
    related.push_back(resource);
    for (const auto& group : Only<GroupState>(related)) {
      const std::shared_ptr<Communicator> communicator = group->link->communicator();
      if (communicator != nullptr && std::ranges::find(used, communicator) == used.end()) {
        used.push_back(communicator);
      }
    }
  }
  return used;
}

absl::Status ReleaseDependents(Session& session, Walk& walk) {
  for (const auto& dependent : walk.Of(Stage::kDependent)) {
    const std::shared_ptr<Job> job = walk.Start(dependent, WhereFor(session, *dependent));
    COHORT_RETURN_IF_ERROR(session.Await(job->what(), [&] { return job->done(); }));
    walk.Settle(dependent);
  }
  return absl::OkStatus();
}

// A rank that knows of a failure need not wait for a vote. One that ran out of time, or was only
// told to stop, needs the vote to learn who is behind it.
absl::Status Agree(Session& session, const Meetings& meetings, const absl::Status& mine) {
  if (mine.ok() || IsSecondHand(mine) || absl::Now() >= session.work_deadline()) {
    return session.Vote(meetings, mine);
  }
  return Reworded(absl::StrCat("on rank ", session.core().info.rank, ", "), mine);
}

// Steps 2 to 6.
absl::Status GoInGoodOrder(Session& session, const Meetings& meetings, Walk& walk) {
  for (const auto& meeting : meetings) session.Attend(meeting);
  const Communicators communicators = Only<Communicator>(walk.left());
  const Communicators used = InUseBy(session.core().ledger, walk.left());
  const bool has_dependents = !walk.Of(Stage::kDependent).empty();
  // The caller's kernels may be using what is attached, on streams that Cohort has never seen.
  const bool memory_in_use = std::ranges::any_of(walk.left(), [](const auto& resource) {
    return resource->kind() == "symmetric-memory" || resource->kind() == "window";
  });

  for (const auto& communicator : communicators) {
    if (OnHost(*communicator)) communicator->Hurry(session.work_deadline());
  }

  absl::Status status = Drain(session, used, memory_in_use);
  if (status.ok()) status = ReleaseDependents(session, walk);
  if (status.ok() && has_dependents) status = Drain(session, communicators);  // Callbacks' work.
  if (status.ok()) status = CheckNoGraphs(session, communicators);
  COHORT_RETURN_IF_ERROR(Agree(session, meetings, status));

  Jobs finalizing;
  for (const auto& communicator : communicators) {
    if (OnHost(*communicator)) continue;
    finalizing.push_back(session.Start(absl::StrCat("finalizing \"", communicator->name(), "\""),
                                       [communicator] { return communicator->Finalize(); }));
  }
  status = session.Await(finalizing);
  if (absl::IsDeadlineExceeded(status) &&
      std::ranges::any_of(communicators, &Communicator::exposed)) {
    status = Reworded("", status,
                      absl::StrCat(". If a CUDA graph captured a raw handle, ", kGraphAdvice));
  }
  return Agree(session, meetings, status);
}

void AbortCommunicator(Session& session, Walk& walk,
                       const std::shared_ptr<Communicator>& communicator,
                       const std::shared_ptr<Signal>& may_free) {
  Core& core = session.core();
  core.recorder->KeepFailed(communicator->history());
  if (OnHost(*communicator) && !session.may_use_bootstrap()) {
    walk.Defer(communicator, "this thread may not call MPI; the next lifecycle call frees it");
    core.deferred.emplace_back([&core, communicator, may_free] {
      if (!communicator->Abort(*may_free).ok()) return;
      core.ledger.Remove(*communicator, Report::kAborted, "Abort");
      if (const auto residue = communicator->Residue()) {
        core.ledger.AddLeftover(residue->first, communicator->name(), residue->second);
      }
    });
    return;
  }
  walk.Start(communicator, WhereFor(session, *communicator),
             [communicator, may_free] { return communicator->Abort(*may_free); });
}

void GoByForce(Session& session, const Meetings& meetings, Walk& walk) {
  const absl::Status cause = walk.report().forced;
  const absl::Time until = session.abort_deadline();
  for (const auto& meeting : meetings) {
    const auto leave = [meeting, cause] { meeting->Leave(cause); };
    session.may_use_bootstrap() ? leave() : session.core().deferred.push_back(leave);
  }

  const auto share_of_time = [&] {
    return absl::Now() + std::min((until - absl::Now()) / 5, absl::Seconds(2));
  };
  const absl::Time in_order_until = share_of_time();
  const Communicators communicators = Only<Communicator>(walk.left());
  const auto fail = [&](Communicator& communicator) {
    communicator.Fail(absl::AbortedError(
        absl::StrCat("\"", communicator.name(), "\" was aborted: ", cause.message())));
  };
  // A callback may run on this very thread, or on one that must keep out of MPI.
  for (const auto& communicator : communicators) {
    if (!OnHost(*communicator)) continue;
    session.may_use_bootstrap() ? communicator->Hurry(in_order_until) : fail(*communicator);
  }
  for (const auto& dependent : walk.Of(Stage::kDependent)) {
    // Kernels may be using registered memory until they are stopped.
    if (dependent->kind() == "buffer" || dependent->kind() == "window") continue;
    if (!walk.Start(dependent, WhereFor(session, *dependent))->Wait(in_order_until)) break;
    walk.Settle(dependent);
  }

  // All at once: a kernel of one communicator may be queued behind a stuck kernel of another.
  const auto may_free = std::make_shared<Signal>();
  for (const auto& communicator : communicators) fail(*communicator);
  for (const auto& communicator : communicators) {
    AbortCommunicator(session, walk, communicator, may_free);
  }
  for (const auto& dependent : walk.Of(Stage::kDependent)) {
    walk.Start(dependent, WhereFor(session, *dependent))->Wait(share_of_time());
    walk.Settle(dependent);
  }
  may_free->Notify();
  walk.Finish(Stage::kCommunicator, until, /*interruptible=*/false);
  walk.FreeMemory(until, /*interruptible=*/false);
  session.SetAsideStuckJobs(std::min(until, absl::Now() + absl::Milliseconds(200)));
}

Meetings WithFarewells(Meetings meetings, const Resources& claimed) {
  for (const auto& scope : Only<Scope>(claimed)) meetings.push_back(scope->farewell);
  return meetings;
}

// Leaves only NCCL's destroy, memory and the names in the walk.
void Begin(Session& session, const Teardown& teardown, Walk& walk) {
  Core& core = session.core();
  absl::Status& forced = walk.report().forced;
  forced = teardown.forced;
  if (forced.ok()) {
    const Meetings meetings = WithFarewells(teardown.meetings, walk.left());
    forced = GoInGoodOrder(session, meetings, walk);
    for (const auto& meeting : meetings) session.Forget(meeting);
  }
  if (forced.ok()) {
    for (const auto& communicator : Only<Communicator>(walk.left())) {
      if (OnHost(*communicator)) walk.Start(communicator, WhereFor(session, *communicator));
    }
    walk.Finish(Stage::kCommunicator, session.abort_deadline(), /*interruptible=*/true);
    return;
  }
  // A waiting Abort wants everything gone, and to do it in two goes could block: freeing one
  // communicator waits for the kernels of all.
  const bool everything = !session.interruption().ok();
  walk.Add(core.ledger.Claim(
      [&](const Resource& resource) { return everything || AnyOf(teardown.kept)(resource); }));
  GoByForce(session, WithFarewells(teardown.meetings, walk.left()), walk);
  walk.EndNames();
  if (everything) AddReleased(walk.report(), core.untold);
}

absl::Time FreeingDeadline(const Session& session) {
  return std::max(session.work_deadline(), session.abort_deadline());
}

}  // namespace

Resources Claim(Core& core, absl::FunctionRef<bool(const Resource&)> chosen, const Links& kept) {
  Resources claimed = core.ledger.Claim(chosen);
  for (const auto& link : Only<Link>(core.ledger.Live())) {
    if (link->idle || std::ranges::find(kept, link) != kept.end()) continue;
    if (!Only<GroupState>(core.ledger.UsersOf(*link)).empty()) continue;
    const Resources more =
        core.ledger.Claim([&](const Resource& one) { return &one == link.get(); });
    claimed.insert(claimed.end(), more.begin(), more.end());
  }
  return claimed;
}

absl::Status Drain(Session& session,
                   const std::vector<std::shared_ptr<Communicator>>& communicators,
                   bool whole_device) {
  Core& core = session.core();
  const auto given_up = std::make_shared<std::atomic<bool>>(false);
  Jobs jobs;
  if (!communicators.empty()) {
    jobs.push_back(session.Start("waiting for queued work", [communicators, given_up] {
      for (Backoff backoff; !*given_up; backoff.Pause()) {
        bool drained = true;
        for (const auto& communicator : communicators) {
          COHORT_ASSIGN_OR_RETURN(const bool done, communicator->Drained());
          drained &= done;
        }
        if (drained) break;
      }
      return absl::OkStatus();
    }));
  }
  if (whole_device || std::ranges::any_of(communicators, &Communicator::HasUnseenWork)) {
    jobs.push_back(
        session.Start("waiting for the GPU", [gpu = core.gpu] { return gpu->Quiesce(); }));
  }
  const absl::Status status = session.Await(jobs);
  *given_up = true;
  return status;
}

absl::Status CheckNoGraphs(const Session& session, const Communicators& communicators) {
  const absl::Time until =
      absl::Now() + std::min(kGraphPatience, (session.work_deadline() - absl::Now()) / 2);
  for (const auto& communicator : communicators) {
    for (Backoff backoff; communicator->LiveGraphs() > 0; backoff.Pause()) {
      if (absl::Now() < until) continue;
      return absl::FailedPreconditionError(absl::StrCat("a CUDA graph that captured \"",
                                                        communicator->name(), "\" still exists; ",
                                                        kGraphAdvice));
    }
  }
  return absl::OkStatus();
}

Report TearDown(Session& session, Teardown teardown) {
  Walk walk(session.core(), session.call(), std::move(teardown.claimed));
  Begin(session, teardown, walk);
  walk.Free(FreeingDeadline(session));
  walk.EndNames();
  walk.report().elapsed = absl::Now() - session.began();
  return std::move(walk.report());
}

void AbortUnusedLinks(Session& session, const absl::Status& cause) {
  const Resources unused = Claim(session.core(), [](const Resource&) { return false; });
  TearDown(session, {.claimed = unused, .forced = cause});
}

absl::Status AbortAll(Session& session, const absl::Status& cause) {
  const Resources all = Claim(session.core(), [](const Resource&) { return true; });
  TearDown(session, {.claimed = all, .forced = cause});
  return Reworded("", cause, ". All groups have been aborted; initialize again");
}

std::shared_future<Report> TearDownInBackground(Session& session, Teardown teardown) {
  Core& core = session.core();
  const auto walk = std::make_shared<Walk>(core, session.call(), teardown.claimed);
  Begin(session, teardown, *walk);
  walk->EndNames();
  TellUntold(session, walk->report());
  const auto promise = std::make_shared<std::promise<Report>>();
  const auto finish = [walk, promise, &core, listed = std::move(teardown.claimed),
                       began = session.began(), until = FreeingDeadline(session)] {
    walk->Free(until);
    AddStranded(core.ledger, listed, walk->report());  // The walk keeps the core alive.
    walk->report().elapsed = absl::Now() - began;
    promise->set_value(std::move(walk->report()));
    return absl::OkStatus();
  };
  std::shared_future<Report> report = promise->get_future().share();
  const auto job = StartJob(core, nullptr, "tearing down in the background", finish,
                            walk->left().empty() ? Job::kOnThisThread : Job::kOnWorker);
  if (job->done() && !job->status().ok()) finish().IgnoreError();  // No thread was to be had.
  core.background.push_back(job);
  return report;
}

absl::Status AwaitBackground(Session& session, size_t most) {
  Jobs& background = session.core().background;
  return session.Await("waiting for a background teardown", [&] {
    std::erase_if(background, [](const auto& job) { return job->done(); });
    return background.size() <= most;
  });
}

void AddReleased(const Report& from, Report& to) {
  std::ranges::copy_if(from.items, std::back_inserter(to.items), [](const Report::Item& item) {
    return item.outcome == Report::kReleased || item.outcome == Report::kAborted;
  });
  to.forced.Update(from.forced);
  to.error.Update(from.error);
}

void TellUntold(Session& session, Report& report) {
  // An Abort that has interrupted this call is the one to tell.
  if (session.interruption().ok()) AddReleased(std::exchange(session.core().untold, {}), report);
}

void AddStranded(Ledger& ledger, const Resources& listed, Report& report) {
  for (Report::Item& item : ledger.Remainder(listed)) {
    if (item.outcome == Report::kStranded) report.items.push_back(std::move(item));
  }
}

void AddRemainder(Session& session, const Resources& listed, Report& report) {
  for (Report::Item& item : session.core().ledger.Remainder(listed)) {
    report.items.push_back(std::move(item));
  }
  report.elapsed = absl::Now() - session.began();
}

}  // namespace cohort::internal
