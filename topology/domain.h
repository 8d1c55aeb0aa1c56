#pragma once

#include <string>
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
std::vector<DomainUse> UseOfDomain(const Layout& layout, Sharing sharing, const Members& domain);

}  // namespace cohort::internal
