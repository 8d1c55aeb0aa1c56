#include "pg/lifecycle/multicast_budget.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/wire.h"
#include "nvls/capability.h"

namespace cohort::internal {
namespace {

using nvls::BindFailure;

constexpr double kUnitsInSlot = 1e6;  // Shares travel as integers.
constexpr int kBindTries = 3;

// The members that are among a few ranks, such as those of a node.
Members Among(const Members& few, const Members& members) {
  std::vector<int> ranks = few.ToVector();
  std::erase_if(ranks, [&](int rank) { return !members.Contains(rank); });
  return Members::Of(ranks).value_or(Members());
}

bool CanDeny(const Call& call) {
  return call.backends().primary()->nvls_denial() != CollectiveBackend::Denial::kImpossible;
}

// The demands of the domain that asks the most, name by name.
std::vector<nvls::Demand> LargestDemands(const Ballot& all) {
  std::vector<nvls::Demand> demands;
  for (const auto& [key, slots] : all.maxima()) {
    std::string_view name = key;
    if (!absl::ConsumePrefix(&name, "slots ")) continue;
    demands.push_back({.name = std::string(name),
                       .slots = static_cast<int>(slots),
                       .local_members = static_cast<int>(*all.MaxOf(absl::StrCat("local ", name))),
                       .priority = static_cast<int>(*all.MaxOf(absl::StrCat("priority ", name)))});
  }
  return demands;
}

void AddPool(const nvls::Pool& pool, int keep_free, Ballot& ballot) {
  for (const auto& [name, demand] : pool.demands) {
    ballot.Max("slots " + name, demand.slots);
    ballot.Max("local " + name, demand.local_members);
    ballot.Max("priority " + name, demand.priority);
  }
  const int free = pool.WholeFree() - keep_free;
  ballot.Min("free", free);
  ballot.Max("demanded", pool.demanded);
  ballot.Max("short", pool.demanded > std::max(free, 0) ? 1 : 0);
}

}  // namespace

void MulticastBudget::Open(Members node, Members domain, bool usable) {
  node_ = std::move(node);
  domain_ = std::move(domain);
  usable_ = usable;
  const bool rack = options_.slots == nvls::kDefaultSlots && Among(node_, domain_) != domain_;
  share_ = nvls::Share(rack ? nvls::kDefaultRackSlots : options_.slots, domain_.size());
}

int MulticastBudget::LocalMembers(const Members& members) const {
  return Among(domain_, members).size();
}

absl::StatusOr<nvls::Pool> MulticastBudget::GatherPool(Call& call, Rendezvous& rendezvous,
                                                       const Members& mates,
                                                       const std::vector<Request>& requests) const {
  const double held = ledger_.SlotsHeld();
  Writer mine;
  mine.Int(std::llround(held * kUnitsInSlot)).Int(std::llround(share_.Free(held) * kUnitsInSlot));
  for (const Request& request : requests) {
    const Members local = Among(domain_, request.members);
    if (request.slots == 0 || local[0] != rank_) continue;
    mine.Int(request.slots).Text(request.name).Int(local.size()).Int(request.priority);
  }
  COHORT_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                          call.Gather(rendezvous, {{"slots", mates, mine.Int(0).Take()}}));
  nvls::Pool pool;
  for (Reader reader(all[0]); reader.more(); ++pool.ranks) {
    pool.held += reader.Int() / kUnitsInSlot;
    pool.free += reader.Int() / kUnitsInSlot;
    while (const int slots = reader.Int()) {
      nvls::Demand& demand = pool.demands[reader.Text()];
      demand.slots += slots;
      demand.local_members = std::max<int>(demand.local_members, reader.Int());
      demand.priority = reader.Int();
      pool.demanded += slots;
    }
  }
  return pool;
}

absl::Status MulticastBudget::Probe(Call& call, const nvls::Pool& pool, Ballot& ballot) {
  const int wanted = options_.probe ? share_.SlotsToProbe(pool) : 0;
  if (wanted == 0) return absl::OkStatus();
  const auto probe = std::make_shared<nvls::Probe>();
  const auto try_slots = [probe, wanted, backend = call.backends().primary(),
                          report = ledger_.LeftoverSink()] {
    for (int tries = 1;; ++tries) {
      backend->ProbeSlots(wanted, *probe);
      if (absl::IsDataLoss(probe->error)) {
        report({"multicast-slot", "probe", std::string(probe->error.message()), Report::kStranded,
                nullptr, nullptr, SlotLease{probe->lost, 1}});
      }
      if (probe->failure != BindFailure::kFabricNotReady || tries == kBindTries) break;
      absl::SleepFor(timing::kBindPause);
    }
    return absl::OkStatus();
  };
  COHORT_RETURN_IF_ERROR(call.Run("probing multicast slots", try_slots));
  if (probe->failure == BindFailure::kUnknown) return absl::OkStatus();
  share_.NoteProbe(pool, probe->slots);
  if (probe->failure != BindFailure::kNone) {
    ballot.Min("found", probe->slots);
    ballot.Max("probe", static_cast<int>(probe->failure));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::set<std::string>> MulticastBudget::Decide(const Ballot& all, bool fits,
                                                              bool may_deny) const {
  std::vector<nvls::Demand> demands = LargestDemands(all);
  std::set<std::string> denied;
  std::erase_if(demands, [&](const nvls::Demand& demand) {
    return may_deny && demand.priority < 0 && denied.insert(demand.name).second;
  });
  if (fits) return denied;
  const int64_t available = std::min(*all.MinOf("free"), all.MinOf("found").value_or(INT64_MAX));
  absl::StatusOr<nvls::Grant> grant = nvls::Decide(demands, std::max<int64_t>(available, 0),
                                                   may_deny && !options_.refuse_when_short);
  if (grant.ok()) {
    denied.merge(grant->without_nvls);
    return denied;
  }
  std::string found;
  if (const std::optional<int64_t> failure = all.MaxOf("probe")) {
    found = absl::StrCat("A probe could bind only ", *all.MinOf("found"),
                         " multicast objects: ", nvls::Explain(static_cast<BindFailure>(*failure)),
                         ". Here, ");
  }
  return WithHolders(Annotate(found, grant.status()));
}

absl::StatusOr<MulticastBudget::Verdict> MulticastBudget::Reserve(
    Call& call, const RendezvousPtr& rendezvous, const std::vector<Request>& requests,
    int keep_free, bool may_deny) {
  if (!usable_) return Verdict();
  const Members mates = Among(domain_, rendezvous->members());
  absl::Status status;
  while (true) {
    share_.Refresh(ledger_.SlotsHeld());
    Ballot ballot = call.NewBallot();
    ballot.Max("background", static_cast<int64_t>(releaser_.InBackground()));
    if (!table_.IdleAmong(rendezvous->members()).empty()) ballot.Max("idle", 1);
    const absl::StatusOr<nvls::Pool> pool =
        status.ok() ? GatherPool(call, *rendezvous, mates, requests) : status;
    status = pool.ok() && mates[0] == rank_ ? Probe(call, *pool, ballot) : pool.status();
    if (pool.ok()) AddPool(*pool, keep_free, ballot);
    COHORT_ASSIGN_OR_RETURN(const Ballot all, call.Vote(rendezvous, std::move(ballot), status));

    const std::optional<int> found = all.MinOf("found");
    const bool fits = all.MaxOf("short") == 0 && (!found || *found >= *all.MaxOf("demanded"));
    if (!fits && all.MaxOf("background") > 0) {  // Those teardowns will give slots back.
      status = releaser_.AwaitBackground(call);
      continue;
    }
    if (!fits && all.MaxOf("idle")) {
      status = releaser_.ReleaseIdle(call, rendezvous->members());
      continue;
    }
    COHORT_ASSIGN_OR_RETURN(const std::set<std::string> denied, Decide(all, fits, may_deny));
    double taken = 0;
    for (const Request& request : requests) {
      if (!denied.contains(request.name))
        taken += 1.0 * request.slots / LocalMembers(request.members);
    }
    const bool exhausted = all.MaxOf("probe") == static_cast<int>(BindFailure::kSlotsExhausted);
    share_.Settle(*pool, denied, ledger_.SlotsHeld(), taken, exhausted ? found : std::nullopt);
    Verdict verdict;
    for (nvls::Demand& demand : LargestDemands(all)) {
      (denied.contains(demand.name) ? verdict.denied : verdict.granted).insert(demand.name);
    }
    return verdict;
  }
}

absl::Status MulticastBudget::Grant(Call& call, const RendezvousPtr& rendezvous,
                                    const SharedList& fresh, int keep_free) {
  if (!usable_) return absl::OkStatus();
  // NCCL lets a child use its parent's objects where both have the same members.
  const auto borrows = [&](const SharedCommunicator& one) {
    return one.parent() != nullptr && one.parent()->binds_multicast() &&
           LocalMembers(one.spec().members) == LocalMembers(one.parent()->spec().members);
  };
  std::vector<Request> requests;
  for (const auto& shared : fresh) {
    const CommunicatorSpec& spec = shared->spec();
    const int slots =
        shared->backend()->Slots(CollectiveBackend::kCommunicator, LocalMembers(spec.members));
    requests.push_back(
        {spec.name, spec.members, borrows(*shared) ? 0 : slots, spec.options.nvls_priority});
  }
  COHORT_ASSIGN_OR_RETURN(const Verdict verdict,
                          Reserve(call, rendezvous, requests, keep_free, CanDeny(call)));
  for (size_t i = 0; i < fresh.size(); ++i) {
    const Request& request = requests[i];
    const bool denied = verdict.denied.contains(request.name);
    const bool borrowed = !denied && borrows(*fresh[i]);
    const SharedCommunicator* const parent = denied ? nullptr : fresh[i]->parent();
    fresh[i]->set_multicast({.binds = borrowed || (!denied && request.slots > 0),
                             .anywhere = verdict.granted.contains(request.name) ||
                                         (parent && parent->multicast().anywhere),
                             .denied = denied,
                             .borrows = borrowed});
    if (!denied) ledger_.Lease(*fresh[i], {request.slots, LocalMembers(request.members)});
  }
  return absl::OkStatus();
}

bool MulticastBudget::PrepareRetry(Call& call, const SharedList& failed,
                                   const absl::Status& verdict, int tries) {
  const std::optional<BindFailure> failure = nvls::BindFailureOf(verdict);
  if (!failure || tries > kBindTries || *failure == BindFailure::kOutOfMemory) return false;
  share_.ForgetProbes();
  if (tries < kBindTries && *failure != BindFailure::kSlotsExhausted) {
    absl::SleepFor(std::min(timing::kBindPause, call.deadline().work() - Now()));
    return true;
  }
  if (!CanDeny(call) || options_.refuse_when_short) return false;
  for (const auto& shared : failed) {
    shared->set_multicast({.denied = true});
    ledger_.EndLeases(*shared);
  }
  return true;
}

SlotLease MulticastBudget::LeaseFor(const SharedCommunicator& shared,
                                    CollectiveBackend::SlotUse use) const {
  if (!shared.binds_multicast()) return {};
  const Members& members = shared.spec().members;
  const int local = LocalMembers(members);
  // NCCL binds no buffer for a communicator that spans the nodes of a fabric.
  if (use == CollectiveBackend::kBuffer && local > Among(node_, members).size()) return {};
  return {shared.backend()->Slots(use, local), local};
}

double MulticastBudget::Fraction(const CollectiveBackend& backend, const Members& members) const {
  if (!usable_) return 0;
  const int local = LocalMembers(members);
  return 1.0 * backend.Slots(CollectiveBackend::kCommunicator, local) / local;
}

double MulticastBudget::Fraction(const SharedCommunicator& shared) const {
  if (!shared.binds_multicast()) return 0;
  return 1.0 * ledger_.SlotsOf(shared) / LocalMembers(shared.spec().members);
}

double MulticastBudget::Room(int keep_free) const {
  return usable_ ? share_.Free(ledger_.SlotsHeld()) - 1.0 * keep_free / domain_.size() : 0;
}

absl::Status MulticastBudget::WithHolders(const absl::Status& status) const {
  constexpr size_t kMostNamed = 12;
  std::vector<std::string> holders;
  for (const Report::Item& item : ledger_.Inventory()) {
    if (item.slots > 0)
      holders.push_back(absl::StrCat(item.kind, " \"", item.name, "\" ", item.slots));
  }
  if (const size_t all = holders.size(); all > kMostNamed) {
    holders.resize(kMostNamed);
    holders.push_back(absl::StrCat("and ", all - kMostNamed, " more"));
  }
  return Annotate("", status,
                  absl::StrCat(". Multicast slots that this registry holds on rank ", rank_, ": ",
                               holders.empty() ? "none" : absl::StrJoin(holders, ", "),
                               "; other registries and processes may hold more"));
}

}  // namespace cohort::internal
