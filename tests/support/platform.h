#pragma once

#include <string>

namespace cohort::test {

// What the test runs on, as mpi_test's `on` chose.
enum class Platform { kHost, kSimulator, kGpu, kSwitch };
Platform platform();

inline bool simulated() { return platform() == Platform::kSimulator; }
// Whether the driver and NCCL are real, with or without the emulated switch.
inline bool OnRealGpu() { return platform() == Platform::kGpu || platform() == Platform::kSwitch; }

// Empty if this machine has the platform. It may start the driver, which a later fork cannot use.
std::string WhyNotHere();

// Lets this process share a GPU with other ranks, by having NCCL take each for a host of its own.
void PassForAHost(int rank);

}  // namespace cohort::test
