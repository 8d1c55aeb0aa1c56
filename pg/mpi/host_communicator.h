#pragma once

#include <mpi.h>

#include <memory>

#include "pg/core/communicator.h"

namespace cohort::internal {

// MPI's result as a status that names the call.
absl::Status CheckMpi(int result, const char* function);
#define COHORT_MPI(function, ...) ::cohort::internal::CheckMpi(function(__VA_ARGS__), #function)

// OK between MPI_Init and MPI_Finalize.
absl::Status MpiRunning();

// A sub-communicator of `parent`, whose ranks are the registry's.
std::shared_ptr<Communicator> NewHostCommunicator(CommunicatorSpec spec,
                                                  std::shared_ptr<const MPI_Comm> parent);

}  // namespace cohort::internal
