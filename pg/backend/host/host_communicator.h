#pragma once

#include <mpi.h>

#include <memory>

#include "pg/backend/backend.h"
#include "pg/coordination/mpi/status.h"

namespace cohort::internal {

// Makes sub-communicators of `parent`, whose ranks are the registry's. Only they keep it alive.
std::shared_ptr<CollectiveBackend> NewHostBackend(std::weak_ptr<const MPI_Comm> parent);

}  // namespace cohort::internal
