#pragma once

#include <string>
#include <vector>

#include "topology/config.h"
#include "topology/layout.h"
#include "topology/members.h"
#include "topology/options.h"

namespace cohort::internal {

// One communicator that a rank takes part in. All its members plan it alike.
struct PlannedCommunicator {
  std::string name;  // Of the first group on it; unique within a rank's plan.
  Members members;
  std::string lane;  // Communicators are interchangeable only within one; empty under kNone.
  GroupOptions options;
  bool cpu = false;  // A CPU twin's.
};

struct PlannedGroup {
  std::string name;  // A kind, or a kind followed by "-cpu".
  int communicator;  // An index into Plan::communicators.
};

// One rank's part of a layout. Communicators come in an order that all ranks share, and include
// those of one member, which a registry makes only on demand.
struct Plan {
  std::vector<PlannedGroup> groups;
  std::vector<PlannedCommunicator> communicators;
};

// Closed form: time and memory do not depend on the world's size. Empty for a rank that the
// layout does not cover.
Plan MakePlan(const Layout& layout, int rank, Sharing sharing);

}  // namespace cohort::internal
