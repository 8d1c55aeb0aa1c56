#pragma once

#include "tests/support/matchers.h"

namespace cohort::test {

// Of MPI_COMM_WORLD.
int Rank();
int Size();

// A barrier over all ranks that sleeps while it waits, for machines with fewer cores than ranks.
void Barrier();

// What the test runs on, as mpi_test's `on` chose.
enum class Platform { kHost, kSimulator, kGpu, kSwitch };
Platform platform();

// Whether the driver and NCCL are real, with or without the emulated switch.
bool OnRealGpu();

}  // namespace cohort::test
