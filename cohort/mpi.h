// Cohort's C++ API with the MPI bootstrap and the host backend.
#pragma once

// IWYU pragma: begin_exports
#include "cohort/cohort.h"
#include "pg/mpi.h"
// IWYU pragma: end_exports
