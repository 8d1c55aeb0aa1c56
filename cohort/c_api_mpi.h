// Cohort's C API with the MPI bootstrap and the host backend.
#pragma once

#include "pg/c_api_mpi.h"  // IWYU pragma: export
