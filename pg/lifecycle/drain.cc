#include "pg/lifecycle/drain.h"

#include <algorithm>
#include <set>

#include "pg/coordination/errors.h"
#include "pg/lifecycle/entries.h"

namespace cohort::internal {
namespace {

std::shared_ptr<Work> StartQuiescing(Call& call) {
  return call.Start("waiting for the GPU",
                    [backend = call.backends().primary()] { return backend->Quiesce(); });
}

// The claimed groups whose GPU communicators are about to be aborted, each with its own.
auto Doomed(const Resources& claimed) {
  std::vector<std::pair<std::shared_ptr<GroupState>, std::shared_ptr<Communicator>>> doomed;
  for (const auto& group : Only<GroupState>(claimed)) {
    const std::shared_ptr<Communicator> one = group->shared->communicator();
    if (one && !one->live() && group->shared->on_gpu()) doomed.emplace_back(group, one);
  }
  return doomed;
}

}  // namespace

absl::Status Drain(Call& call, const Communicators& communicators, bool whole_device) {
  const auto given_up = std::make_shared<std::atomic<bool>>(false);
  Works works;
  if (!communicators.empty()) {
    works.push_back(call.Start("waiting for queued work", [communicators, given_up] {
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
    works.push_back(StartQuiescing(call));
  }
  absl::Status status = call.Await(works);
  *given_up = true;
  return status;
}

absl::Status CheckNoGraphs(const Call& call, const Communicators& communicators) {
  const Instant until =
      Now() + std::min(timing::kGraphPatience, (call.deadline().work() - Now()) / 2);
  for (const auto& communicator : communicators) {
    for (Backoff backoff; communicator->Blocked(); backoff.Pause()) {
      if (Now() < until) continue;
      return absl::FailedPreconditionError(absl::StrCat("a CUDA graph that captured \"",
                                                        communicator->name(), "\" still exists; ",
                                                        kGraphAdvice));
    }
  }
  return absl::OkStatus();
}

void PledgeInStep(const Communicator& communicator, const std::string& key, Ballot& ballot) {
  const History& history = *communicator.history();
  ballot.Pledge(key, communicator.spec().id + history.collectives(), communicator.spec().members);
  ballot.Add(key, history.NetSends());
}

void WarnPeers(Call& call, const Resources& claimed, Instant until) {
  std::set<std::shared_ptr<Communicator>> doomed;
  for (const auto& [group, one] : Doomed(claimed)) {
    if (!one->spec().borrowed) doomed.insert(one);
  }
  if (doomed.empty()) return;
  const auto busy = std::make_shared<Communicators>();
  const auto find = call.Start("looking for unfinished work", [doomed, busy] {
    for (const auto& one : doomed) {
      if (one->HasUnseenWork() || one->HasUnfinishedWork()) busy->push_back(one);
    }
    return absl::OkStatus();
  });
  const bool known = find->Wait(std::min(until, Now() + timing::kInFlight));
  call.TellCutShort(known ? *busy : Communicators(doomed.begin(), doomed.end()), until);
}

void WarnOfAbort(Call& call, const Options& options, const Resources& claimed,
                 const absl::Status& cause, Instant until) {
  if (options.before_abort == nullptr) return;
  const auto groups = Doomed(claimed);
  if (groups.empty()) return;
  const bool unseen =
      std::ranges::any_of(groups, [](const auto& one) { return one.second->HasUnseenWork(); });

  // Work that Cohort has not seen is over only if the device falls idle.
  const bool busy = unseen && !StartQuiescing(call)->Wait(Now() + timing::kInFlight);
  const auto warn = [groups, busy, cause, handler = options.before_abort, ledger = &call.ledger()] {
    std::vector<Group> cut_short;
    for (const auto& [group, communicator] : groups) {
      if (communicator->HasUnfinishedWork() || (busy && communicator->HasUnseenWork())) {
        cut_short.push_back(Handles::Of(group));
      }
    }
    const Resource::Releasing releasing(ledger);
    handler(cause, cut_short);
    // The caller has been told, and may queue work as soon as the abort frees its thread.
    for (const auto& [group, communicator] : groups) {
      if (group->fence != nullptr) group->fence->Lower(group->shared.get());
    }
    return absl::OkStatus();
  };
  call.Start("calling before_abort", warn)->Wait(until);
}

}  // namespace cohort::internal
