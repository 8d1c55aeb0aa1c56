#pragma once

#include <set>
#include <string>
#include <vector>

#include "tests/campaign/board.h"
#include "tests/campaign/player.h"
#include "tests/sim/control.h"

namespace cohort::test {

// Equal on all live ranks, but for `calls`.
struct Verdict {
  // Each starts with its kind and a colon. The kinds "late" and "timeout" can come from load alone.
  std::vector<std::string> violations;
  std::set<std::string> tags;  // What happened, for the figures.
  std::string first_failure;
  absl::Duration overrun;  // How far past the deadline the slowest call returned.
  std::vector<int> live;
  std::vector<sim::Call> calls;  // That this rank made in the steps.
};

// Plays a scenario on all ranks and judges it; see docs/verification.md. A hang ends the process.
// `sabotage` names a promise to break on purpose, as a negative control.
Verdict Try(const Rig& rig, Board& board, const Scenario& scenario, const std::string& sabotage);

}  // namespace cohort::test
