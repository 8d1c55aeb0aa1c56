#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pg/options.h"

namespace cohort::test {

// A set of ranks, a bit for each.
using Mask = uint32_t;
inline Mask AllOf(int size) { return (Mask{1} << size) - 1; }
std::vector<int> RanksOf(Mask mask);

struct Step {
  enum Kind {
    kCreate,
    kInitialize,
    kReconfigure,
    kNewGroup,
    kDefault,
    kCollective,
    kWarmUp,
    kGraph,
    kCallback,
    kBuffer,
    kSymmetric,
    kWindow,  // Over the latest symmetric memory.
    kStaging,
    kSuspend,
    kResume,
    kReleaseGroup,
    kReleaseAttachment,  // The latest.
    kShrink,             // To the step's ranks.
    kDestroy,
    kDestroyInBackground,
    kAbort,
    kRecycle,
    kRecycleGroup,
  };

  Kind kind;
  Mask ranks;  // Who takes part.
  std::string group = {};
  int variant = 0;
  LayoutConfig layout = {};
  // Of an Abort: ranks whose peers have shrunk without them, so their callbacks' calls may fail.
  Mask dropped = 0;
};

struct Scenario {
  std::string ToString() const;

  Options options;
  int free_slots = 128;  // On the simulated switch.
  std::vector<Step> steps;

  std::string faults;  // In SIM_FAULT's syntax.
  std::string action = "none";
  size_t armed_at = 0;   // The step from which faults count calls.
  absl::Duration delay;  // What the faults may add to one call.
  bool harmless = true;  // Whether all steps must succeed even so.
  Mask racing = 0;       // Who calls Abort from a second thread during that step.
  absl::Duration race_after;

  // What a rank does once a step has failed.
  bool abort_at_once = true;  // If the failure was its own, so that peers need not wait.
  Mask ends_by_abort = 0;     // The rest call Destroy.
};

// The same on every rank and every machine. With `exits`, the fault ends a process.
Scenario RandomScenario(uint64_t seed, int size, int nccl_version, bool exits);

// Create, Initialize with TP2 PP2, an all-reduce and Destroy, on 4 ranks.
Scenario OneCycle(const std::string& faults);

}  // namespace cohort::test
