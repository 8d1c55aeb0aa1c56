#pragma once

#include "tests/support/matchers.h"
#include "tests/support/platform.h"

namespace cohort::test {

// Of MPI_COMM_WORLD.
int Rank();
int Size();

// A barrier over all ranks that sleeps while it waits, for machines with fewer cores than ranks.
void Barrier();

}  // namespace cohort::test
