#pragma once

// What the switch's libcuda.so.1 exports besides the driver's functions, for dlsym. A process runs
// on the switch if they are there. All are thread-safe.
extern "C" {

// Of the whole node.
struct CohortSwitchPool {
  int slots;
  int slots_in_use;
  int peak_slots;
  int objects;  // Multicast objects alive, with or without a slot.
  int objects_made;
  int times_emptied;  // How often the last object went after NCCL had bound one.
  // What ended only because a process that held it did.
  int abandoned_slots;
  int abandoned_objects;
};

void cohortSwitchReadPool(CohortSwitchPool* pool);
void cohortSwitchSetSlots(int slots);
void cohortSwitchResetPeak();  // To the number now in use.

// Replaces this process's faults, in the syntax of --fault, and restarts their counts.
void cohortSwitchSetFaults(const char* faults);

// Which of the node's GPUs this process has.
int cohortSwitchGpu();

// Has `listener` told of each emulated call as it ends, with its CUPTI id and parameters.
using CohortSwitchListener = void (*)(const char* call, unsigned id, const void* parameters,
                                      int result);
void cohortSwitchListen(CohortSwitchListener listener);
}
