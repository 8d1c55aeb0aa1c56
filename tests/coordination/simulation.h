// Runs the coordination layer through a scenario, on a fake clock and without threads, and checks
// its promises. The same scenario always takes the same course.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>

#include "tests/coordination/program.h"
#include "tests/coordination/scenario.h"

namespace cohort::test {

enum class Check {
  kEndsInTime,       // Each call returns by its deadline and the roll call's grace.
  kNoLiveRankNamed,  // A named rank had been dead, frozen, cut off or outside all calls.
  kOneView,          // All committed views form one line, each sharing ranks with the one before.
  kNothingLeft,      // No rendezvous stays open, and no message is kept but from a dead rank.
  kPromise,          // The scenario's own.
};

struct Outcome {
  std::optional<Check> violated;
  std::string violation;
  uint64_t digest = 0;
  int64_t calls = 0;
  int64_t verdicts = 0;  // Calls that named ranks.
  int64_t views = 0;
  int64_t most_messages = 0;  // Sent and received by one rank.
  std::string first_error;
};

// `log`, if any, gets a line for each packet, each fault and each call's return.
Outcome Simulate(const Scenario& scenario, PlantedBug bug = PlantedBug::kNone,
                 std::ostream* log = nullptr);

}  // namespace cohort::test
