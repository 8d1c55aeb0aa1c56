// The multicast budget. No rank sees all the groups of its NVLink domain, since a further group
// involves its members alone. So each rank owns a share of the budget and is charged its fraction
// of each group's slots, and the ranks in a call pool their shares. The shares always sum to the
// budget, so the domain stays within it with no message between strangers.
#include "pg/core/slots.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "nvls/budget.h"
#include "pg/core/errors.h"
#include "pg/core/nccl_communicator.h"
#include "pg/core/teardown.h"
#include "pg/core/wire.h"

namespace cohort::internal {
namespace {

constexpr double kUnitsInSlot = 1e6;  // Shares travel as integers.
// A probe while nothing is held asks for this many, so that a small pool becomes known exactly.
// Later probes cannot tell: NCCL binds half of a communicator's slots only when it needs them.
constexpr int kFirstProbe = 32;
constexpr int kFabricTries = 3;
constexpr absl::Duration kFabricPause = absl::Milliseconds(200);

// What the ranks of one call that share a domain hold and ask for.
struct Pool {
  int ranks = 0;
  double held = 0;
  double free = 0;
  std::map<std::string, nvls::Demand> demands;
  int demanded = 0;
};

int WholeSlots(double slots) { return static_cast<int>(std::floor(slots + 1e-3)); }

Members InDomain(const Core& core, const Members& members) {
  std::vector<int> ranks = core.domain.ToVector();
  std::erase_if(ranks, [&](int rank) { return !members.Contains(rank); });
  return *Members::Of(ranks);
}

absl::StatusOr<Pool> GatherPool(Session& session, Meeting& meeting, const Members& mates,
                                const std::vector<SlotRequest>& requests) {
  Core& core = session.core();
  Writer mine;
  mine.Int(std::llround(core.ledger.SlotShare() * kUnitsInSlot));
  mine.Int(std::llround(FreeSlotShare(core) * kUnitsInSlot));
  for (const SlotRequest& request : requests) {
    const Members local = InDomain(core, request.members);
    if (request.slots == 0 || local[0] != core.info.rank) continue;
    mine.Int(request.slots).Text(request.name).Int(local.size()).Int(request.priority);
  }
  mine.Int(0);
  COHORT_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                          session.Gather(meeting, {{"slots", mates, mine.Take()}}));
  Pool pool;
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

// Tries the slots before NCCL does, unless as many have been seen free before.
absl::Status Probe(Session& session, const Pool& pool, Ballot& ballot) {
  Core& core = session.core();
  const double needed_share = (pool.held + pool.demanded) / pool.ranks;
  if (!core.options.nvls.probe || pool.demanded == 0 || needed_share <= core.slots.proven + 1e-3) {
    return absl::OkStatus();
  }
  const int wanted = std::min(pool.held > 0 ? pool.demanded : std::max(pool.demanded, kFirstProbe),
                              core.options.nvls.slots);
  const auto probe = std::make_shared<nvls::Probe>();
  COHORT_RETURN_IF_ERROR(session.Run("probing multicast slots", [probe, wanted,
                                                                 device = core.gpu->device,
                                                                 owner = core.shared_from_this()] {
    for (int tries = 1;; ++tries) {
      *probe = nvls::ProbeSlots(device, wanted);
      if (absl::IsDataLoss(probe->error)) {
        owner->ledger.AddLeftover("multicast-slot", "probe", std::string(probe->error.message()),
                                  std::make_shared<SlotCharge>(SlotCharge{1, 1}));
      }
      if (probe->failure != nvls::BindFailure::kFabricNotReady || tries == kFabricTries) break;
      absl::SleepFor(kFabricPause);
    }
    return absl::OkStatus();
  }));
  if (probe->failure == nvls::BindFailure::kUnknown) return absl::OkStatus();
  const double seen = 1.0 * probe->slots / core.domain.size() + pool.held / pool.ranks;
  core.slots.proven = probe->slots >= pool.demanded ? std::max(seen, needed_share) : seen;
  if (probe->failure != nvls::BindFailure::kNone) {
    ballot.Min("found", probe->slots);
    ballot.Max("probe", static_cast<int>(probe->failure));
  }
  return absl::OkStatus();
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

absl::StatusOr<std::set<std::string>> Decide(Core& core, const Ballot& all, bool fits,
                                             bool may_deny) {
  std::vector<nvls::Demand> demands = LargestDemands(all);
  std::set<std::string> denied;
  if (may_deny) {
    std::erase_if(demands, [&](const nvls::Demand& demand) {
      return demand.priority < 0 && denied.insert(demand.name).second;
    });
  }
  if (fits) return denied;
  const int64_t available = std::min(*all.MinOf("free"), all.MinOf("found").value_or(INT64_MAX));
  absl::StatusOr<nvls::Grant> grant = nvls::Decide(
      demands, std::max<int64_t>(available, 0), may_deny && !core.options.nvls.refuse_when_short);
  if (grant.ok()) {
    denied.merge(grant->without_nvls);
    return denied;
  }
  std::string found;
  if (const std::optional<int64_t> failure = all.MaxOf("probe")) {
    found = absl::StrCat("A probe could bind only ", *all.MinOf("found"), " multicast objects: ",
                         nvls::Explain(static_cast<nvls::BindFailure>(*failure)), ". Here, ");
  }
  return WithSlotHolders(core, Reworded(found, grant.status()));
}

}  // namespace

int LocalMembers(const Core& core, const Members& members) {
  return InDomain(core, members).size();
}

bool CanDenyNvls(const Core& core) {
  const int version = core.gpu->nccl->version;
  return version >= gpu::kNcclNvlsHostMode ||
         (version >= gpu::kNcclNoCache && core.options.nvls.change_environment);
}

double FreeSlotShare(Core& core) {
  return 1.0 * core.slots.capacity / core.domain.size() + core.slots.credit -
         core.ledger.SlotShare();
}

absl::StatusOr<std::set<std::string>> ReserveSlots(Session& session,
                                                   const std::shared_ptr<Meeting>& meeting,
                                                   const std::vector<SlotRequest>& requests,
                                                   int keep_free, bool may_deny) {
  Core& core = session.core();
  if (!core.info.nvls.ok()) return std::set<std::string>();
  const Members mates = InDomain(core, meeting->members());
  absl::Status status;
  while (true) {
    // Whoever had the slots that a probe missed may have given them back.
    if (core.ledger.SlotShare() == 0) core.slots.capacity = core.options.nvls.slots;
    std::erase_if(core.background, [](const auto& job) { return job->done(); });
    Ballot ballot = session.NewBallot();
    ballot.Max("background", static_cast<int64_t>(core.background.size()));
    const absl::StatusOr<Pool> pool =
        status.ok() ? GatherPool(session, *meeting, mates, requests) : status;
    status = pool.status();
    if (pool.ok()) {
      if (mates[0] == core.info.rank) status = Probe(session, *pool, ballot);
      for (const auto& [name, demand] : pool->demands) {
        ballot.Max("slots " + name, demand.slots);
        ballot.Max("local " + name, demand.local_members);
        ballot.Max("priority " + name, demand.priority);
      }
      const int free = WholeSlots(pool->free) - keep_free;
      ballot.Min("free", free);
      ballot.Max("demanded", pool->demanded);
      ballot.Max("short", pool->demanded > std::max(free, 0) ? 1 : 0);
    }
    COHORT_ASSIGN_OR_RETURN(const Ballot all, session.Vote(meeting, std::move(ballot), status));

    const std::optional<int64_t> found = all.MinOf("found");
    const bool fits = all.MaxOf("short") == 0 && (!found || *found >= *all.MaxOf("demanded"));
    if (!fits && all.MaxOf("background") > 0) {
      status = AwaitBackground(session);
      continue;
    }
    COHORT_ASSIGN_OR_RETURN(std::set<std::string> denied, Decide(core, all, fits, may_deny));

    // Share out what is left evenly again.
    double left = pool->free;
    if (all.MaxOf("probe") == static_cast<int>(nvls::BindFailure::kSlotsExhausted)) {
      const int held = WholeSlots(pool->held / pool->ranks * core.domain.size());
      core.slots.capacity = std::min<int64_t>(core.slots.capacity, *found + held);
      left = std::min(left, 1.0 * *found * pool->ranks / core.domain.size());
    }
    for (const auto& [name, demand] : pool->demands) {
      if (!denied.contains(name)) left -= demand.slots;
    }
    double taken = 0;
    for (const SlotRequest& request : requests) {
      if (denied.contains(request.name)) continue;
      taken += 1.0 * request.slots / LocalMembers(core, request.members);
    }
    core.slots.credit += taken + left / pool->ranks - FreeSlotShare(core);
    return denied;
  }
}

absl::Status GrantNvls(Session& session, const std::shared_ptr<Meeting>& meeting,
                       const Links& links, int keep_free) {
  Core& core = session.core();
  if (!core.info.nvls.ok()) return absl::OkStatus();
  std::vector<SlotRequest> requests;
  for (const auto& link : links) {
    const CommunicatorSpec& spec = link->spec;
    const int local = spec.backend == Backend::kNccl ? LocalMembers(core, spec.members) : 0;
    requests.push_back({spec.name, spec.members,
                        nvls::CommunicatorSlots(core.gpu->nccl->version, local),
                        spec.options.nvls_priority});
  }
  COHORT_ASSIGN_OR_RETURN(const std::set<std::string> denied,
                          ReserveSlots(session, meeting, requests, keep_free, CanDenyNvls(core)));
  for (size_t i = 0; i < links.size(); ++i) {
    Link& link = *links[i];
    link.deny_nvls = denied.contains(link.name());
    link.binds_multicast = !link.deny_nvls && requests[i].slots > 0;
    if (!link.binds_multicast) continue;
    core.ledger.Charge(link, std::make_shared<SlotCharge>(SlotCharge{
                                 requests[i].slots, LocalMembers(core, link.spec.members)}));
  }
  return absl::OkStatus();
}

absl::Status WithSlotHolders(Core& core, const absl::Status& status) {
  return Reworded(
      "", status,
      absl::StrCat(". Multicast slots that this registry holds on rank ", core.info.rank, ": ",
                   core.ledger.SlotHolders(), "; other registries and processes may hold more"));
}

}  // namespace cohort::internal
