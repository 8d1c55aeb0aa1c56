// Runs a job whose ranks watch one another, recover, join and leave, on a fake clock and without
// threads. Its deadline is never reached, so each wait must end for a reason.
//
// - kEndsInTime: soon after the last fault, all ranks train in one view, stand by or have stopped.
// - kNoLiveRankNamed: a named rank had been dead, frozen, cut off or stopped.
// - kOneView: all committed views form one line, each sharing ranks with the one before.
// - kPromise: where ranks only die, join and leave, all know of a death within 2 s, and the job
//   goes on unless it has lost half its ranks or all those with a place.
#pragma once

#include "tests/coordination/simulation.h"

namespace cohort::test {

Outcome SimulateChanges(const Scenario& scenario, PlantedBug bug = PlantedBug::kNone,
                        std::ostream* log = nullptr);

}  // namespace cohort::test
