// Cohort's C++ API with the MPI bootstrap and the host backend.
#pragma once

// IWYU pragma: begin_exports
#include "cohort/cohort.h"
#if __cplusplus >= 202002L  // Or cohort.h has said why not.
#include "pg/mpi.h"
#endif
// IWYU pragma: end_exports
