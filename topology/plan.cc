#include "topology/plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "topology/domain.h"

namespace cohort::internal {
namespace {

// Whether two groups share depends only on what all their members know alike: a kind's groups are
// disjoint, so every member of a group finds the same other kinds with exactly those members.
void AddGroup(Plan& plan, PlannedCommunicator wanted) {
  const auto shares = [&](const PlannedCommunicator& other) {
    return !wanted.lane.empty() && other.lane == wanted.lane && other.cpu == wanted.cpu &&
           other.members == wanted.members &&
           SharingKey(other.options) == SharingKey(wanted.options);
  };
  const auto found = std::find_if(plan.communicators.begin(), plan.communicators.end(), shares);
  plan.groups.push_back({wanted.name, static_cast<int>(found - plan.communicators.begin())});
  if (found == plan.communicators.end()) {
    plan.communicators.push_back(std::move(wanted));
    return;
  }
  GroupOptions& options = found->options;
  options.nvls_priority = std::max(options.nvls_priority, wanted.options.nvls_priority);
  if (options.name.empty()) options.name = std::move(wanted.options.name);
}

}  // namespace

Plan MakePlan(const Layout& layout, int rank, Sharing sharing) {
  Plan plan;
  for (const std::string& kind : layout.kinds()) {
    const std::optional<Members> members = layout.GroupOf(kind, rank);
    if (!members) continue;
    const std::string lane(sharing == Sharing::kLanes ? layout.LaneOf(kind)
                           : sharing == Sharing::kAll ? "all"
                                                      : "");
    AddGroup(plan, {kind, *members, lane, layout.OptionsOf(kind)});
    if (layout.HasTwin(kind)) {
      AddGroup(plan, {absl::StrCat(kind, kTwinSuffix), *members, lane, {}, /*cpu=*/true});
    }
  }
  return plan;
}

bool CanBeWarmChild(std::string_view lane, int size, GroupOptions options) {
  options.high_priority_stream = false;
  return !lane.empty() && size > 1 && options.nvls_priority >= 0 && SharingKey(options).empty();
}

std::vector<DomainUse> UseOfDomain(const Layout& layout, Sharing sharing, const Members& domain,
                                   bool warm) {
  const auto is_child = [&](const PlannedCommunicator& each) {
    return warm && !each.cpu && CanBeWarmChild(each.lane, each.members.size(), each.options);
  };
  std::vector<DomainUse> uses;
  std::set<std::string> lanes, children;
  int local_ranks = 0;
  std::map<std::pair<std::string, int>, size_t> index;  // By name and first member.
  for (int place = 0; place < domain.size(); ++place) {
    local_ranks += layout.ranks().Contains(domain[place]);
    for (const PlannedCommunicator& each : MakePlan(layout, domain[place], sharing).communicators) {
      if (each.cpu || each.members.size() < 2) continue;
      if (is_child(each)) {
        lanes.insert(each.lane);
        children.insert(each.name);
      }
      const auto [entry, added] = index.try_emplace({each.name, each.members[0]}, uses.size());
      if (added) uses.push_back({each.name, 0, each.members.size(), each.options.nvls_priority});
      ++uses[entry->second].local_members;
    }
  }
  if (!warm || local_ranks == 0) return uses;
  std::erase_if(uses, [&](const DomainUse& use) {
    return use.local_members == local_ranks && children.contains(use.name);
  });
  // A parent spans all ranks, also where only the pipeline's ends have a group in its lane.
  for (const PlannedCommunicator& each :
       MakePlan(layout, layout.ranks()[0], sharing).communicators) {
    if (is_child(each)) lanes.insert(each.lane);
  }
  for (const std::string& lane : lanes) {
    uses.push_back({std::string(kParentPrefix) + lane, local_ranks, layout.ranks().size(), 0});
  }
  return uses;
}

}  // namespace cohort::internal
