#include "nvls/budget.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gpu/nccl_version.h"

namespace cohort::nvls {
namespace {

bool UsesNvls(int nccl_version, int local_members) {
  return local_members >= (gpu::nccl::kNvlsForPairs.In(nccl_version) ? 2 : 3);
}

void Merge(std::vector<Demand>& demands, Demand demand) {
  if (demand.slots <= 0) return;
  for (Demand& other : demands) {
    if (other.name != demand.name) continue;
    other.slots += demand.slots;
    other.local_members = std::max(other.local_members, demand.local_members);
    other.priority = std::max(other.priority, demand.priority);
    return;
  }
  demands.push_back(std::move(demand));
}

}  // namespace

int CommunicatorSlots(int nccl_version, int local_members) {
  if (!UsesNvls(nccl_version, local_members)) return 0;
  return gpu::nccl::kOneMulticastObject.In(nccl_version) ? 1 : 2;
}

int WindowSlots(int nccl_version, int local_members) {
  return local_members >= (gpu::nccl::kWindowSlotForPairs.In(nccl_version) ? 2 : 3) ? 1 : 0;
}

int RegisteredBufferSlots(int nccl_version, int local_members) {
  if (gpu::nccl::kOneMulticastObject.In(nccl_version)) return 0;
  return UsesNvls(nccl_version, local_members) ? 1 : 0;
}

void AddDemand(std::vector<Demand>& demands, int nccl_version, std::string_view name,
               int local_members, int priority) {
  Merge(demands, {std::string(name), CommunicatorSlots(nccl_version, local_members), local_members,
                  priority});
}

absl::StatusOr<Grant> Decide(std::vector<Demand> demands, int available, bool may_deny) {
  available = std::max(available, 0);
  std::vector<Demand> ranked;
  for (Demand& demand : demands) Merge(ranked, std::move(demand));
  std::sort(ranked.begin(), ranked.end(), [](const Demand& a, const Demand& b) {
    return std::tie(b.priority, b.local_members, a.name) <
           std::tie(a.priority, a.local_members, b.name);
  });

  Grant grant;
  int needed = 0;
  std::vector<std::string> takers;
  for (const Demand& demand : ranked) {
    needed += demand.slots;
    takers.push_back(absl::StrCat(demand.name, " ", demand.slots));
    if ((may_deny && demand.priority < 0) || demand.slots > available - grant.slots) {
      grant.without_nvls.insert(demand.name);
    } else {
      grant.slots += demand.slots;
    }
  }
  if (may_deny || grant.without_nvls.empty()) return grant;
  return absl::ResourceExhaustedError(absl::StrCat(
      "the groups need ", needed, " multicast slots in one NVLink domain (",
      absl::StrJoin(takers, ", "), ") but ", available, " are available; ", grant.slots,
      " would fit, with no NVLS for ", absl::StrJoin(grant.without_nvls, ", "),
      ". Share more communicators (sharing=all), release other groups, let groups go without NVLS "
      "(NCCL 2.29.7 or later), or set NCCL_NVLS_ENABLE=0"));
}

}  // namespace cohort::nvls
