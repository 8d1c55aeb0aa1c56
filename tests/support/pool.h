#pragma once

#include <optional>
#include <string>

// A test's view of the node's multicast slots, on the simulator and on the emulated switch alike.
// Every function is thread-safe, and all but Present() end the process if it runs on neither.
namespace cohort::test::pool {

bool Present();

int SlotsInUse();
int PeakSlots();
void ResetPeak();  // To the number now in use.
void SetSlots(int slots);

// The node's multicast objects, with or without a slot. The simulator does not count them.
std::optional<int> ObjectsAlive();

// Replaces this process's faults, and restarts their counts. Both take the five cuMulticast calls
// that change something, as in "call=cuMulticastBindMem,ranks=1+2,nth=3,action=error:802".
void SetFaults(const std::string& faults);

}  // namespace cohort::test::pool
