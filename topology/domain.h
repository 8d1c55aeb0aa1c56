#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "topology/config.h"
#include "topology/layout.h"
#include "topology/members.h"

namespace cohort::internal {

// A communicator, as one NVLink domain sees it.
struct DomainUse {
  std::string name;
  int local_members;  // Those in the domain.
  int size;
  int nvls_priority;
};

// One entry for each GPU communicator of two or more members that has a member in `domain`, which
// may hold ranks outside the layout. The time taken depends on the domain's size alone.
// With `warm`, each lane's parent has one too, and a child that uses its parent's multicast objects
// has none.
std::vector<DomainUse> UseOfDomain(const Layout& layout, Sharing sharing, const Members& domain,
                                   bool warm = false);

// Before a lane, it names that lane's warm parent.
inline constexpr std::string_view kParentPrefix = "parent:";

// Whether a GPU communicator can be split from its lane's warm parent. A parent has NCCL's default
// settings, which bound those of its children.
bool CanBeWarmChild(std::string_view lane, int size, GroupOptions options);

}  // namespace cohort::internal
