#include "tests/support/pool.h"

#include <dlfcn.h>

#include "tests/sim/control.h"
#include "tools/switch/control.h"

// Null unless the process runs on the switch.
#define COHORT_CONTROL(name) reinterpret_cast<decltype(&name)>(FindInDriver(#name))

namespace cohort::test::pool {
namespace {

void* FindInDriver(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver != nullptr ? dlsym(driver, name) : nullptr;
}

bool OnSwitch() { return COHORT_CONTROL(cohortSwitchReadPool) != nullptr; }

CohortSwitchPool Read() {
  CohortSwitchPool pool = {};
  COHORT_CONTROL(cohortSwitchReadPool)(&pool);
  return pool;
}

}  // namespace

bool Present() { return OnSwitch() || sim::Loaded(); }
int SlotsInUse() { return OnSwitch() ? Read().slots_in_use : sim::SlotsInUse(); }
int PeakSlots() { return OnSwitch() ? Read().peak_slots : sim::PeakSlots(); }
void ResetPeak() { OnSwitch() ? COHORT_CONTROL(cohortSwitchResetPeak)() : sim::ResetPeak(); }

void SetSlots(int slots) {
  OnSwitch() ? COHORT_CONTROL(cohortSwitchSetSlots)(slots) : sim::SetSlots(slots);
}

std::optional<int> ObjectsAlive() {
  return OnSwitch() ? std::optional(Read().objects) : std::nullopt;
}

void SetFaults(const std::string& faults) {
  OnSwitch() ? COHORT_CONTROL(cohortSwitchSetFaults)(faults.c_str()) : sim::SetFaults(faults);
}

}  // namespace cohort::test::pool
