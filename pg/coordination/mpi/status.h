#pragma once

#include <mpi.h>

#include "base/status.h"

namespace cohort::internal {

// MPI's result as a status that names the call.
absl::Status CheckMpi(int result, const char* function);
#define COHORT_MPI(function, ...) ::cohort::internal::CheckMpi(function(__VA_ARGS__), #function)

// Not OK if the program has brought another MPI than this library was built for. That one would
// crash on any call with a handle.
absl::Status SameMpi();

// OK between MPI_Init and MPI_Finalize, of the same MPI.
absl::Status MpiRunning();

}  // namespace cohort::internal
