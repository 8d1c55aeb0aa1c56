#include "pg/lifecycle/communicator_factory.h"

#include <algorithm>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/wire.h"
#include "gpu/nccl.h"
#include "gpu/nccl_settings.h"
#include "nvls/capability.h"

namespace cohort::internal {
namespace {

using Deferral = SharedCommunicator::Deferral;

// One id's listener serves this many ranks at most, once a group is large.
constexpr int kRanksForEachId = 128;
// One creation waits for its peers part of the time, which a second can use.
constexpr int kLeastWidth = 2;

int IdsOf(const CommunicatorSpec& spec) {
  return std::max(spec.members.size() / kRanksForEachId, 1);
}

// Which of the communicator's ids this rank makes. Makers are spread over the members, and differ
// from one communicator to the next, so that no rank listens for all.
std::optional<int> IdToMake(const CommunicatorSpec& spec) {
  const int ids = IdsOf(spec);
  const int64_t size = spec.members.size();
  const int64_t shift = static_cast<int64_t>(spec.id % (size / ids));
  for (int id = 0; id < ids; ++id) {
    if (id * size / ids + shift == spec.rank) return id;
  }
  return std::nullopt;
}

// One round, in which each communicator's ids reach its own members alone.
absl::StatusOr<std::vector<std::vector<std::string>>> TradeIds(Call& call, Rendezvous& rendezvous,
                                                               const Communicators& all) {
  const auto tallies = std::make_shared<std::vector<Tally>>();
  COHORT_RETURN_IF_ERROR(call.Run("making unique ids", [all, tallies] {
    for (const auto& communicator : all) {
      const CommunicatorSpec& spec = communicator->spec();
      Writer mine;
      if (const std::optional<int> index = IdToMake(spec)) {
        COHORT_ASSIGN_OR_RETURN(const std::string id, communicator->MakeId());
        mine.Int(*index).Text(id);
      }
      tallies->push_back({absl::StrCat(spec.id), spec.members, mine.Take()});
    }
    return absl::OkStatus();
  }));
  COHORT_ASSIGN_OR_RETURN(const std::vector<std::string> results,
                          call.Gather(rendezvous, std::move(*tallies)));
  std::vector<std::vector<std::string>> ids(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    ids[i].resize(IdsOf(all[i]->spec()));
    for (Reader reader(results[i]); reader.more();) {
      const size_t index = reader.Int() % ids[i].size();
      ids[i][index] = reader.Text();
    }
  }
  return ids;
}

std::vector<std::pair<std::string, std::string>> GroupSettings(const std::string& lane,
                                                               const CommunicatorSpec& spec) {
  constexpr size_t kMostNamed = 16;
  std::string order = spec.order.empty() ? "ascending" : absl::StrJoin(spec.order, ",");
  if (spec.order.size() > kMostNamed) {
    order = absl::StrCat(absl::StrJoin(absl::MakeSpan(spec.order).first(kMostNamed), ","),
                         ",... (digest ", absl::Hex(StableHash(0, order)), ")");
  }
  return {{"the group's lane", lane.empty() ? "none" : lane},
          {"the group's options", SharingKey(spec.options)},
          {"the group's nvls_priority", absl::StrCat(spec.options.nvls_priority)},
          {"the members' order", order}};
}

}  // namespace

Ballot OpeningBallot(const Call& call) {
  Ballot ballot = call.NewBallot();
  call.backends().primary()->AddSettings(ballot);
  return ballot;
}

void RequireGroupSettings(const std::string& lane, const CommunicatorSpec& spec, Ballot& ballot) {
  for (const auto& [what, value] : GroupSettings(lane, spec)) ballot.Require(what, value);
}

uint64_t DigestOfGroup(const std::string& lane, const CommunicatorSpec& spec) {
  uint64_t digest = StableHash(spec.id, spec.name);
  for (const auto& [what, value] : GroupSettings(lane, spec)) digest = StableHash(digest, value);
  return digest;
}

std::shared_ptr<Communicator> CommunicatorFactory::Enrol(
    Call& call, const std::shared_ptr<SharedCommunicator>& shared) {
  MulticastPlan plan = shared->multicast();
  plan.local_members = budget_.LocalMembers(shared->spec().members);
  auto communicator = shared->backend()->NewCommunicator(
      shared->spec(), plan, shared->parent() ? shared->parent()->communicator() : nullptr);
  call.WatchCutShort(*communicator);
  const uint64_t key = communicator->policy().may_call_mpi ? Communicator::kCallsMpiKey : 0;
  call.ledger()
      .Enrol(communicator, {shared}, key)
      .IgnoreError();  // Only the turn's holder ends that.
  call.ledger().ShareLeases(*shared, *communicator);
  call.executor().recorder->Watch(communicator->history());
  return communicator;
}

// Where only the environment can turn NVLS off, those that must do without go in a second wave.
absl::Status CommunicatorFactory::CreateByIds(Call& call, Rendezvous& rendezvous,
                                              const SharedList& list, const Communicators& all,
                                              std::unique_ptr<gpu::ScopedNvlsOff>& off) const {
  if (all.empty()) return absl::OkStatus();
  COHORT_ASSIGN_OR_RETURN(const auto ids, TradeIds(call, rendezvous, all));
  const bool two_waves =
      list[0]->backend()->nvls_denial() == CollectiveBackend::Denial::kByEnvironment;
  for (const bool second_wave : {false, true}) {
    std::vector<std::pair<std::string, Task>> tasks;
    for (size_t i = 0; i < all.size(); ++i) {
      if ((two_waves && list[i]->multicast().denied) != second_wave) continue;
      if (second_wave && !off) off = std::make_unique<gpu::ScopedNvlsOff>();
      tasks.emplace_back(absl::StrCat("making \"", all[i]->name(), "\""),
                         [one = all[i], ids = ids[i]] { return one->Create(ids); });
    }
    const absl::Status status = call.RunPaced(std::move(tasks), std::max(cores_, kLeastWidth));
    RenewExitHook();
    COHORT_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

// MPI's creation blocks until all members are in it, and nothing calls it off. So each rank first
// has a thread waiting to enter, and the ranks then vote on entering. The error is that vote's; the
// creation's own goes into `status`, for the vote that commits.
absl::StatusOr<Communicators> CommunicatorFactory::CreateJointly(Call& call,
                                                                 const RendezvousPtr& rendezvous,
                                                                 const SharedList& list,
                                                                 absl::Status& status) {
  constexpr char kWhat[] = "making MPI communicators";
  std::promise<Communicators> go;
  const auto waiting = std::make_shared<std::atomic<bool>>(false);
  const auto create = [waiting, wake = call.Waker(), all = go.get_future().share()] {
    *waiting = true;
    wake->Notify();
    absl::Status first;  // Peers wait in the later ones, so go on after a failure.
    for (const auto& communicator : all.get()) first.Update(communicator->Create({}));
    return first;
  };
  const auto work = call.workers_may_use_bootstrap() ? call.Start(kWhat, create) : nullptr;
  absl::Status ready = call.Await(kWhat, [&] { return work == nullptr || *waiting; });
  ready.Update(call.interruption());
  absl::Status verdict = call.VoteToEnter(rendezvous, ready);
  Communicators made;
  for (const auto& shared : verdict.ok() ? list : SharedList()) made.push_back(Enrol(call, shared));
  go.set_value(made);
  if (!verdict.ok()) {
    if (work != nullptr && !work->Withdraw()) work->Wait(call.abort_deadline());
    return verdict;
  }
  status = work != nullptr ? call.Await({work}) : create();
  return made;
}

// NCCL gives one code for any failure of CUDA, a lack of memory included.
bool CommunicatorFactory::MadeRoom(Call& call, const RendezvousPtr& rendezvous,
                                   const absl::Status& verdict) {
  if (options_.keep_idle == 0 || gpu::NcclCode(verdict) != ncclUnhandledCudaError) return false;
  Ballot ballot = call.NewBallot();
  if (!table_.IdleAmong(rendezvous->members()).empty()) ballot.Max("idle", 1);
  const absl::Status released = releaser_.ReleaseIdle(call, rendezvous->members());
  const absl::StatusOr<Ballot> all = call.Vote(rendezvous, std::move(ballot), released);
  return all.ok() && all->MaxOf("idle");
}

absl::Status CommunicatorFactory::Make(Call& call, const RendezvousPtr& rendezvous,
                                       const Batch& batch) {
  SharedList on_host;
  SharedList by_id;
  SharedList children;
  for (const auto& shared : batch.list) {
    (shared->parent()                     ? children
     : shared->backend()->creates_by_id() ? by_id
                                          : on_host)
        .push_back(shared);
  }
  Communicators host;
  absl::Status status;
  if (batch.any_on_host) {
    COHORT_ASSIGN_OR_RETURN(host, CreateJointly(call, rendezvous, on_host, status));
  }
  for (int tries = 1;; ++tries) {
    Communicators made;
    Communicators split;
    for (const auto& shared : by_id) made.push_back(Enrol(call, shared));
    for (const auto& shared : children) split.push_back(Enrol(call, shared));
    std::unique_ptr<gpu::ScopedNvlsOff> off;  // Until no creation is running, even after a failure.
    if (status.ok()) status = CreateByIds(call, *rendezvous, by_id, made, off);
    if (status.ok()) off.reset();
    if (status.ok()) status = batch.splits.Run(call, releaser_, split);
    made.insert(made.end(), split.begin(), split.end());
    if (status.ok() && options_.connect) status = Connect(call, made);
    absl::Status verdict = call.Vote({rendezvous}, status);
    if (verdict.ok()) {
      for (size_t i = 0; i < host.size(); ++i) on_host[i]->set_communicator(host[i]);
      for (size_t i = 0; i < by_id.size(); ++i) by_id[i]->set_communicator(made[i]);
      for (size_t i = 0; i < split.size(); ++i) children[i]->set_communicator(split[i]);
      return verdict;
    }
    const bool bind_failed = nvls::BindFailureOf(verdict).has_value();
    if (rendezvous->over().ok() && batch.splits.empty() &&
        (bind_failed || options_.keep_idle > 0)) {
      releaser_.RollBack(call, AsResources(made), verdict);
      if (MadeRoom(call, rendezvous, verdict)) {
        // Resume makes idle ones too.
        std::erase_if(by_id, [](const auto& shared) { return !shared->live(); });
        status = absl::OkStatus();
        continue;
      }
      status = call.interruption();
      if (status.ok() && rendezvous->over().ok() &&
          budget_.PrepareRetry(call, by_id, verdict, tries))
        continue;
    } else if (status.ok() && !rendezvous->over().ok()) {
      verdict = Annotate("", verdict,
                         ". This was the last round, so other ranks may have succeeded; this one "
                         "has rolled back");
    }
    if (bind_failed) verdict = budget_.WithHolders(verdict);
    releaser_.RollBack(call, Joined(Joined(AsResources(made), host), batch.splits.parents()),
                       verdict);
    return verdict;
  }
}

absl::Status CommunicatorFactory::Establish(Call& call, const RendezvousPtr& rendezvous,
                                            Batch fresh, const RendezvousList& farewells,
                                            int keep_free) {
  absl::Status status = budget_.Grant(call, rendezvous, fresh.list, keep_free);
  std::erase_if(fresh.list, [&](const auto& shared) { return options_.lazy || shared->alone(); });
  fresh.any_on_host &= !options_.lazy;
  if (status.ok()) status = Make(call, rendezvous, fresh);
  if (status.ok()) return status;
  for (const auto& farewell : farewells) farewell->Leave(status);  // For any peer that did commit.
  releaser_.AbortUnused(call, status);
  return status;
}

absl::StatusOr<bool> CommunicatorFactory::TakeOverIdle(Call& call, const RendezvousPtr& rendezvous,
                                                       SharedList& lazy) {
  Ballot ballot = call.NewBallot();
  SharedList takers;
  SharedList offers;
  for (const auto& shared : lazy) {
    if (auto idle = table_.FindIdle(shared->spec(), shared->lane(), offers)) {
      ballot.Pledge("offers", shared->spec().id - idle->spec().id, shared->spec().members);
      takers.push_back(shared);
      offers.push_back(std::move(idle));
    } else {
      ballot.Max("left", 1);
    }
  }
  const absl::StatusOr<Ballot> all = call.Vote(rendezvous, std::move(ballot));
  // Peers that have the result are using them by now.
  if (!all.ok()) releaser_.RollBack(call, AsResources(offers), all.status());
  COHORT_RETURN_IF_ERROR(all.status());
  if (!all->Balanced("offers")) return true;

  Ledger& ledger = call.ledger();
  for (size_t i = 0; i < takers.size(); ++i) {
    SharedCommunicator& idle = *offers[i];
    for (const auto& user : ledger.UsersOf(idle)) {
      if (user->Is<Communicator>() || user->Is<Scope>()) ledger.Move(*user, idle, takers[i]);
    }
    ledger.EndLeases(*takers[i]);
    ledger.ShareLeases(idle, *takers[i]);
    takers[i]->set_multicast(idle.multicast());
    if (takers[i]->deferral() == Deferral::kUnsettled) takers[i]->set_deferral(Deferral::kSettled);
    takers[i]->set_communicator(idle.communicator());
  }
  releaser_.Run(call, {.claimed = ledger.Claim(AsResources(offers))});
  std::erase_if(lazy, [](const auto& shared) { return shared->communicator() != nullptr; });
  return all->MaxOf("left").has_value();
}

absl::Status CommunicatorFactory::MakeLazy(Call& call, const RendezvousPtr& rendezvous, Batch batch,
                                           bool any_unsettled) {
  if (options_.keep_idle > 0) {
    COHORT_ASSIGN_OR_RETURN(const bool any_left, TakeOverIdle(call, rendezvous, batch.list));
    if (!any_left) return absl::OkStatus();
  }
  SharedList unsettled;
  RendezvousList farewells;
  for (const auto& shared : batch.list) {
    if (shared->deferral() != Deferral::kUnsettled) continue;
    unsettled.push_back(shared);
    farewells.push_back(rendezvous->OpenFarewell(shared->spec().members, shared->spec().id));
  }
  absl::Status status;
  if (any_unsettled) status = budget_.Grant(call, rendezvous, unsettled, /*keep_free=*/0);
  if (status.ok()) status = Make(call, rendezvous, batch);
  for (size_t i = 0; i < unsettled.size(); ++i) {
    if (status.ok()) {
      unsettled[i]->set_deferral(Deferral::kSettled);
      call.ledger().Enrol(std::make_shared<Scope>(farewells[i]), {unsettled[i]}).IgnoreError();
    } else if (unsettled[i]->live()) {
      farewells[i]->Leave(status);  // For any peer that did commit.
      call.ledger().EndLeases(*unsettled[i]);
    }
  }
  return status;
}

absl::StatusOr<std::shared_ptr<Communicator>> CommunicatorFactory::MakeOnFirstUse(
    Call& call, const GroupState& group) {
  SharedCommunicator& shared = *group.shared;
  // Each has a channel of its own, so that first uses may come in any order.
  const std::string purpose =
      absl::StrCat("first use ", shared.exclusive() ? group.namesake : 0, " ", shared.name());
  const bool unsettled = shared.deferral() == Deferral::kUnsettled;
  Ballot ballot = OpeningBallot(call);
  ballot.Require("the group's lifetime", absl::StrCat(absl::Hex(shared.spec().id)));
  if (unsettled) RequireGroupSettings(shared.lane(), shared.spec(), ballot);
  call.GiveTurn();
  if (!shared.first_use().Take(call.deadline().vote())) {
    return absl::DeadlineExceededError(
        absl::StrCat(call.name(), " did not end in time on another thread"));
  }
  const absl::Cleanup give = [&] { shared.first_use().Give(); };
  if (std::shared_ptr<Communicator> made = shared.communicator()) return made;

  call.StopIf([&] {
    return shared.communicator() ? absl::AlreadyExistsError("another call made it") : group.Awake();
  });
  const RendezvousPtr rendezvous = call.Meet(shared.spec().members, purpose);
  absl::Status status = call.Vote(rendezvous, std::move(ballot)).status();
  if (status.ok()) status = call.VoteForTurn(rendezvous);
  call.StopIf(nullptr);
  if (status.ok())
    status = MakeLazy(call, rendezvous, {{group.shared}, !shared.on_gpu()}, unsettled);
  // The call that made it on a peer may not have ended here yet.
  if (absl::IsAlreadyExists(status)) call.TakeTurn(call.deadline().vote());
  if (std::shared_ptr<Communicator> made = shared.communicator()) return made;
  return status.ok() ? group.Awake() : status;
}

absl::Status CommunicatorFactory::Adopt(Call& call,
                                        const std::shared_ptr<SharedCommunicator>& shared) {
  const std::shared_ptr<Communicator> communicator = Enrol(call, shared);
  const bool here = communicator->policy().may_call_mpi && !call.workers_may_use_bootstrap();
  absl::Status status = call.Run(
      "checking the communicator", [communicator] { return communicator->Create({}); },
      here ? WorkerPool::kOnThisThread : WorkerPool::kAtOnce);
  status.ok() ? shared->set_communicator(communicator) : releaser_.AbortUnused(call, status);
  return status;
}

// One after another. Connecting is mostly page faults and pinning, which do not go faster together,
// and kernels of several communicators that wait for one another can deadlock.
absl::Status CommunicatorFactory::Connect(Call& call, const Communicators& all) {
  for (const auto& one : all) {
    // MPI has nothing to connect, and a parent's connections are made by its children.
    if (one->policy().may_call_mpi || one->spec().is_parent) continue;
    COHORT_RETURN_IF_ERROR(
        call.Run(absl::StrCat("connecting \"", one->name(), "\""),
                 [one, report = call.ledger().LeftoverSink()] { return one->Connect(report); }));
  }
  return absl::OkStatus();
}

}  // namespace cohort::internal
