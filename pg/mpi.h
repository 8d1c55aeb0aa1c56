#pragma once

#include <mpi.h>

#include <memory>

#include "absl/status/statusor.h"
#include "pg/bootstrap.h"
#include "pg/group.h"

namespace cohort {

// A bootstrap over the ranks of `comm`. Registry::Create duplicates it, which is collective, and
// then leaves it alone. If that times out, the next collective call on `comm` must be another
// Create, which takes it up, or MPI_Finalize, which then waits up to 2 s for it. Cohort never
// initializes or finalizes MPI.
//
// Below MPI_THREAD_MULTIPLE, Cohort calls MPI only on the thread that called Cohort, so make
// lifecycle calls and host collectives on a thread that may call MPI. Abort is safe on any thread.
//
// One wait has no deadline below that level: MPI cannot make a sub-communicator without blocking,
// so a rank that is lost just after it has said that it is ready for one holds its peers.
std::unique_ptr<Bootstrap> MpiBootstrap(MPI_Comm comm);

// The MPI communicator of a host group. It belongs to the registry, as Group::nccl()'s does.
absl::StatusOr<MPI_Comm> MpiCommOf(const Group& group);

// For Registry::Borrow. The group's sends and receives use tag 7 on the communicator.
NativeCommunicator Native(MPI_Comm comm);

}  // namespace cohort
