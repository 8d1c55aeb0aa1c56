#pragma once

#include <mpi.h>

#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"

// MPI reuses a freed communicator's context for the next one, and Open MPI then hands that one any
// message still on its way to the old. So a communicator is freed only once nothing more can
// arrive, and until then it waits here. Like MPI's contexts, the list belongs to the whole process.
namespace cohort::internal {

// `try_free` must not wait. It is called now, and by each later sweep until it returns true.
void Quarantine(std::function<bool()> try_free);

// Call it only on a thread that may call MPI. Cheap when there is nothing to do.
void SweepQuarantine();

// An MPI_Comm_idup, which cannot be cancelled.
struct Duplication {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
};

// Keeps one that timed out, for the next attempt on the same communicator to take up.
void KeepDuplication(MPI_Comm source, std::unique_ptr<Duplication> duplication);
// Null if none was kept.
std::unique_ptr<Duplication> TakeDuplication(MPI_Comm source);

// Runs `work` unless MPI_Finalize has begun, which waits for it. For Cohort's own threads.
void UnlessFinalizing(absl::FunctionRef<void()> work);

// Keeps memory for the life of the process, because an MPI operation that could not be cancelled
// may still use it.
void KeepForMpi(std::shared_ptr<void> memory);

}  // namespace cohort::internal
