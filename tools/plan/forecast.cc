#include "tools/plan/forecast.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gpu/nccl_version.h"
#include "topology/domain.h"
#include "topology/plan.h"

namespace cohort::tools {
namespace {

using internal::Layout;

// What one communicator held on each rank with NCCL 2.28 over sockets. See docs/plan.md.
constexpr int kGpuMib = 16;
// The same on the P2P transport, for one that has two or more members in the NVLink domain.
constexpr int kNvlinkGpuMib = 518;
constexpr int kHostMib = 90;
constexpr int kDescriptors = 14;
constexpr int kThreads = 3;

// NVLS credits, and data buffers of 16 channels x 16 x 128 KiB for each local GPU, as on H100.
constexpr int kCreditMib = 2;
constexpr int kDataMibPerMember = 32;
// Within one domain, NCCL tunes no collective of fewer members to NVLS, and so binds no data.
constexpr int kFewestMembersForNvls = 5;

KindForecast Survey(const Layout& layout, const std::string& name, const Machine& machine) {
  KindForecast kind = {
      .name = name, .label = layout.OptionsOf(name).name, .lane = std::string(layout.LaneOf(name))};
  for (std::vector<int>& group : layout.AllGroups(name)) {
    std::sort(group.begin(), group.end());
    const int nodes = BlocksSpanned(group, machine.gpus_per_node);
    ++kind.groups;
    kind.size.Include(static_cast<int>(group.size()));
    kind.nodes.Include(nodes);
    if (nodes > 1) ++kind.crossing_nodes;
    if (BlocksSpanned(group, machine.gpus_per_domain) > 1) ++kind.crossing_domains;
  }
  return kind;
}

// Gives the names that go without NVLS in the domain.
std::set<std::string> ExamineSlots(const Layout& layout, const Members& domain,
                                   Forecast& forecast) {
  const Machine& machine = forecast.machine;
  if (machine.slots == 0) return {};
  const bool selective = gpu::nccl::kNoCache.In(machine.nccl_version);
  std::vector<nvls::Demand> demands;
  for (const internal::DomainUse& use :
       UseOfDomain(layout, forecast.sharing, domain, forecast.warm)) {
    nvls::AddDemand(demands, machine.nccl_version, use.name, use.local_members, use.nvls_priority);
  }
  int slots = 0;
  for (const nvls::Demand& demand : demands) {
    if (!selective || demand.priority >= 0) slots += demand.slots;
  }
  if (slots > forecast.slots) {
    forecast.slots = slots;
    forecast.demands = demands;
  }
  if (!selective) return {};
  std::set<std::string> denied = nvls::Decide(demands, machine.slots, true)->without_nvls;
  forecast.without_nvls.insert(denied.begin(), denied.end());
  return denied;
}

void ExamineDomain(const Layout& layout, const Members& domain, Forecast& forecast) {
  const Machine& machine = forecast.machine;
  const std::set<std::string> denied = ExamineSlots(layout, domain, forecast);
  for (const int rank : domain.ToVector()) {
    const internal::Plan plan = MakePlan(layout, rank, forecast.sharing);
    int groups = 0;
    auto kind = forecast.kinds.begin();  // In the same order as the plan's groups.
    for (const internal::PlannedGroup& group : plan.groups) {
      const internal::PlannedCommunicator& communicator = plan.communicators[group.communicator];
      while (kind->name != group.name) ++kind;
      if (communicator.members.size() < 2) continue;
      kind->communicators.insert(communicator.name);
      if (!communicator.cpu) ++groups;
    }
    int communicators = 0;
    int64_t memory = 0;
    for (const internal::PlannedCommunicator& each : plan.communicators) {
      if (each.cpu || each.members.size() < 2) continue;
      ++communicators;
      int local = 1;
      const int place = *each.members.PlaceOf(rank);
      for (const int step : {-1, 1}) {
        for (int other = place + step;
             other >= 0 && other < each.members.size() && domain.Contains(each.members[other]);
             other += step) {
          ++local;
        }
      }
      memory += local > 1 ? kNvlinkGpuMib : kGpuMib;
      if (machine.slots > 0 && !denied.contains(each.name) &&
          nvls::CommunicatorSlots(machine.nccl_version, local) > 0) {
        const bool binds_data = local >= kFewestMembersForNvls || local < each.members.size();
        memory += kCreditMib + (binds_data ? kDataMibPerMember * local : 0);
      }
    }
    forecast.groups = std::max(forecast.groups, groups);
    forecast.communicators = std::max(forecast.communicators, communicators);
    forecast.gpu_memory_mib = std::max(forecast.gpu_memory_mib, memory);
  }
}

void WarnOfCrossings(const Layout& layout, Forecast& forecast) {
  const int domain = forecast.machine.gpus_per_domain;
  const std::string_view blocks =
      domain == forecast.machine.gpus_per_node ? "nodes" : "NVLink domains";
  const std::map<std::string_view, std::string_view> traffic = {
      {"tp", "every layer's all-reduce"},
      {"etp", "every expert layer's all-reduce"},
      {"gtp", "every weight gather"},
      {"ep", "token dispatch"},
      {"cp-level-0", "the innermost context exchange"}};
  for (const KindForecast& kind : forecast.kinds) {
    const auto found = traffic.find(kind.name);
    if (found == traffic.end() || kind.crossing_domains == 0) continue;
    // Wide expert parallelism is a usual choice, and etp often just repeats tp.
    if (kind.name == "ep" && kind.size.most > domain) continue;
    if (kind.name == "etp" && kind.size.most == layout.config().tp) continue;
    const std::string cure =
        domain % kind.size.most != 0 ? absl::StrCat("choose a size that divides ", domain)
        : layout.config().rank_offset % domain != 0
            ? absl::StrCat("choose a rank_offset that is a multiple of ", domain)
            : "move its axis earlier in the order, or shrink the axes before it";
    forecast.warnings.push_back(absl::StrFormat(
        "%d of %d %s groups cross %s, so %s runs over the network; %s", kind.crossing_domains,
        kind.groups, kind.name, blocks, found->second, cure));
  }
}

// Cohort cannot know what a mesh's axes carry, but the fastest is where its owner wants NVLink.
void WarnOfFastestAxis(const Layout& layout, Forecast& forecast) {
  const Machine& machine = forecast.machine;
  const int domain = machine.gpus_per_domain;
  for (int axis = static_cast<int>(layout.config().mesh.size()) - 1; axis >= 0; --axis) {
    const KindForecast& kind =
        *std::ranges::find(forecast.kinds, layout.config().mesh[axis].name, &KindForecast::name);
    if (kind.size.most == 1) continue;
    if (kind.crossing_domains == 0 || kind.size.most > domain) return;
    forecast.warnings.push_back(absl::StrFormat(
        "%d of %d %s groups cross %s, although that is the fastest axis and would fit in one; "
        "choose a %s %d",
        kind.crossing_domains, kind.groups, kind.name,
        domain == machine.gpus_per_node ? "nodes" : "NVLink domains",
        domain % kind.size.most != 0 ? "size that divides" : "rank_offset that is a multiple of",
        domain));
    return;
  }
}

void WarnOfBudgets(Forecast& forecast) {
  const Machine& machine = forecast.machine;
  if (forecast.slots > machine.slots && !gpu::nccl::kNoCache.In(machine.nccl_version)) {
    forecast.warnings.emplace_back(
        nvls::Decide(forecast.demands, machine.slots, false).status().message());
  } else if (forecast.slots > machine.slots) {
    forecast.warnings.push_back(absl::StrFormat(
        "the groups ask for %d multicast slots but %d are available, so %s would go without NVLS; "
        "share more communicators, or choose with nvls_priority",
        forecast.slots, machine.slots, absl::StrJoin(forecast.without_nvls, ", ")));
  }
  if (machine.memory_budget_mib && forecast.gpu_memory_mib > *machine.memory_budget_mib) {
    forecast.warnings.push_back(absl::StrFormat(
        "communicators take about %d MiB of each GPU's memory but the budget is %d MiB; share more "
        "of them, or give some a negative nvls_priority",
        forecast.gpu_memory_mib, *machine.memory_budget_mib));
  }
}

void WarnOfChoices(const Layout& layout, Forecast& forecast) {
  const int per_node = forecast.machine.gpus_per_node;
  if (const int last = *layout.config().world % per_node; last != 0 && forecast.nodes > 1) {
    forecast.warnings.push_back(absl::StrFormat(
        "the last node uses %d of its %d GPUs; use a multiple of %d ranks, or set --gpus_per_node",
        last, per_node, per_node));
  }
  if (forecast.sharing != Sharing::kAll) return;
  for (const KindForecast& kind : forecast.kinds) {
    for (const std::string& communicator : kind.communicators) {
      if (layout.LaneOf(communicator) == kind.lane) continue;
      forecast.warnings.push_back(absl::StrFormat(
          "sharing=all puts groups of different lanes, such as %s and %s, on one communicator, "
          "where their work cannot overlap; use sharing=lanes for training",
          communicator, kind.name));
      return;
    }
  }
}

}  // namespace

void Extent::Include(int value) {
  least = most == 0 ? value : std::min(least, value);
  most = std::max(most, value);
}

std::string Extent::ToString() const {
  return least == most ? absl::StrCat(most) : absl::StrCat(least, "-", most);
}

int BlocksSpanned(const std::vector<int>& ranks, int block) {
  int count = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == 0 || ranks[i] / block != ranks[i - 1] / block) ++count;
  }
  return count;
}

Forecast MakeForecast(const Layout& layout, Sharing sharing, bool warm, const Machine& machine) {
  Forecast forecast = {.machine = machine, .sharing = sharing, .warm = warm};
  for (const std::string& kind : layout.kinds()) {
    forecast.kinds.push_back(Survey(layout, kind, machine));
    if (layout.HasTwin(kind)) {
      forecast.kinds.push_back(Survey(layout, absl::StrCat(kind, internal::kTwinSuffix), machine));
    }
  }
  const int first = layout.ranks()[0];
  const int last = first + layout.ranks().size() - 1;
  const int width = machine.gpus_per_domain;
  forecast.nodes = last / machine.gpus_per_node - first / machine.gpus_per_node + 1;
  forecast.domains = last / width - first / width + 1;
  forecast.domains_examined =
      layout.ranks().size() <= kMaxExaminedRanks ? forecast.domains : kMaxExaminedRanks / width;
  for (int64_t i = 0; i < forecast.domains_examined; ++i) {
    const int domain =
        first / width + static_cast<int>(i * forecast.domains / forecast.domains_examined);
    ExamineDomain(layout, Members::Range(domain * width, width), forecast);
  }
  forecast.host_memory_mib = forecast.communicators * kHostMib;
  forecast.descriptors = forecast.communicators * kDescriptors;
  forecast.threads = forecast.communicators * kThreads;
  layout.config().mesh.empty() ? WarnOfCrossings(layout, forecast)
                               : WarnOfFastestAxis(layout, forecast);
  WarnOfBudgets(forecast);
  WarnOfChoices(layout, forecast);
  return forecast;
}

}  // namespace cohort::tools
