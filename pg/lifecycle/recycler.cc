#include "pg/lifecycle/recycler.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "pg/lifecycle/drain.h"
#include "topology/members_math.h"

namespace cohort::internal {
namespace {

// Nothing stays idle on a GPU with less than this part of its memory free.
constexpr double kLeastFreeMemory = 0.1;
// A later group can make idle ones yield only if all their members are its own, so Recycle leaves
// this part of the multicast budget to those that cannot.
constexpr double kSlotsNeverIdle = 0.5;

bool MemoryIsShort(Call& call) {
  const auto look = [backend = call.backends().primary()] {
    COHORT_ASSIGN_OR_RETURN(const double free, backend->FreeShare());
    return free < kLeastFreeMemory ? absl::ResourceExhaustedError("") : absl::OkStatus();
  };
  return !call.Run("reading the GPU's free memory", look).ok();
}

// One that had to do without NVLS would pass that on to a group that need not.
bool WorthKeeping(const SharedCommunicator& shared) {
  return shared.awake() && !shared.failed() && !shared.communicator()->Blocked() &&
         (!shared.multicast().denied || shared.spec().options.nvls_priority < 0);
}

std::string KeepKey(const SharedCommunicator& shared) {
  return absl::StrCat("keep ", shared.spec().id);
}

std::map<uint64_t, SharedList> ByMembers(const SharedList& list) {
  std::map<uint64_t, SharedList> sets;
  for (const auto& one : list) sets[MembersMath::Fingerprint(one->spec().members)].push_back(one);
  return sets;
}

}  // namespace

SharedList Recycler::Surplus(Call& call, SharedList candidates, double room,
                             const SharedList& taken) const {
  const auto idle = [](const auto& one) { return one != nullptr && one->idle(); };
  int64_t left = std::ssize(table_.idle()) - std::ranges::count_if(taken, idle) +
                 std::ranges::count_if(candidates, std::not_fn(idle));
  const bool full = options_.keep_idle > 0 &&
                    std::ranges::any_of(candidates, &SharedCommunicator::on_gpu) &&
                    MemoryIsShort(call);
  std::ranges::sort(candidates, {}, [](const auto& one) {
    return std::tuple(one->communicator() != nullptr, !one->idle(), one->idle_since(),
                      one->spec().id);
  });
  SharedList surplus;
  for (const auto& one : candidates) {
    const double slots = budget_.Fraction(*one);
    const bool in_the_way = (room < -nvls::kSlack && slots > 0) || (full && one->on_gpu());
    if (left <= options_.keep_idle && !in_the_way && one->communicator() != nullptr) continue;
    surplus.push_back(one);
    room += slots;
    --left;
  }
  return surplus;
}

// There may be no set of ranks that covers them all, so each set of members votes for itself.
absl::Status Recycler::AgreeToKeep(Call& call, const SharedList& candidates,
                                   Releaser::Order& order) {
  double room = budget_.EvenShare() * (1 - kSlotsNeverIdle);
  for (const auto& one : table_.idle()) room -= budget_.Fraction(*one);
  SharedList sound;
  RendezvousList watched;
  for (const auto& one : candidates) {
    for (const auto& scope : Only<Scope>(call.ledger().UsersOf(*one))) {
      watched.push_back(scope->farewell);
    }
    if (one->communicator() == nullptr || !WorthKeeping(*one)) continue;
    sound.push_back(one);
    if (!one->idle()) room -= budget_.Fraction(*one);
  }
  std::set willing(sound.begin(), sound.end());
  for (const auto& one : Surplus(call, sound, room)) willing.erase(one);

  const std::map<uint64_t, SharedList> sets = ByMembers(candidates);
  std::vector<Ballot> ballots;
  for (const auto& [fingerprint, list] : sets) {
    order.where.push_back(call.Meet(list[0]->spec().members, "recycling"));
    Ballot& ballot = ballots.emplace_back(call.NewBallot());
    for (const auto& one : list) {
      if (willing.contains(one)) PledgeInStep(*one->communicator(), KeepKey(*one), ballot);
    }
  }
  // A peer that aborts or destroys instead shows at the farewells.
  RendezvousList everywhere = order.where;
  for (const auto& scope : Only<Scope>(order.claimed)) {
    call.Attend(everywhere.emplace_back(scope->farewell));
    watched.push_back(scope->farewell);
  }
  if (everywhere.empty()) return absl::OkStatus();
  ballots.resize(everywhere.size(), call.NewBallot());
  call.StopIf([&] {
    for (const auto& farewell : watched) COHORT_RETURN_IF_ERROR(farewell->Abandoned());
    return absl::OkStatus();
  });
  const auto results = call.VoteIn(everywhere, std::move(ballots), absl::OkStatus());
  call.StopIf(nullptr);
  COHORT_RETURN_IF_ERROR(results.status());

  SharedList kept;
  for (size_t i = 0; const auto& [fingerprint, list] : sets) {
    std::ranges::copy_if(list, std::back_inserter(kept), [&](const auto& one) {
      return willing.contains(one) && (*results)[i].Balanced(KeepKey(*one));
    });
    ++i;
  }
  table_.MakeIdle(kept, [&](const Members& members) -> const Rendezvous& {
    return *order.where[std::distance(sets.begin(), sets.find(MembersMath::Fingerprint(members)))];
  });
  order.spared = AsResources(kept);
  return absl::OkStatus();
}

Releaser::Order Recycler::Recycle(Call& call, const Resources& roots, bool among_all) {
  Ledger& ledger = call.ledger();
  Releaser::Order order = {.claimed = ledger.Claim(roots), .lists_idle = true};
  std::set<std::shared_ptr<SharedCommunicator>> loose;
  for (const auto& group : Only<GroupState>(order.claimed)) {
    if (!ledger.HasUser<GroupState>(*group->shared)) loose.insert(group->shared);
  }
  SharedList candidates;
  std::ranges::copy_if(loose, std::back_inserter(candidates), [&](const auto& one) {
    return options_.keep_idle > 0 && one->communicator() != nullptr && !one->alone() &&
           !one->spec().borrowed;
  });
  for (const auto& [fingerprint, list] : ByMembers(among_all ? SharedList() : candidates)) {
    for (const auto& idle : table_.IdleAmong(list[0]->spec().members)) {
      if (loose.insert(idle).second) candidates.push_back(idle);
    }
  }
  for (const auto& idle : among_all ? table_.idle() : SharedList()) {
    loose.insert(candidates.emplace_back(idle));
  }
  // Peers may have candidates where this rank has none.
  if (options_.keep_idle > 0) order.forced = AgreeToKeep(call, candidates, order);

  Resources ended;
  for (const auto& kept : Only<SharedCommunicator>(order.spared)) {
    loose.erase(kept);
    kept->forget_stream();
    std::ranges::copy_if(ledger.UsersOf(*kept), std::back_inserter(ended), [](const auto& user) {
      return user->policy().stage == ReleasePolicy::kMemory;
    });
  }
  ended.insert(ended.end(), loose.begin(), loose.end());
  order.claimed = Joined(std::move(order.claimed), ledger.Claim(ended));
  return order;
}

}  // namespace cohort::internal
