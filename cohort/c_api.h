// Cohort's C API. It needs no MPI; <cohort/c_api_mpi.h> adds the MPI bootstrap.
#pragma once

#include "pg/c_api.h"  // IWYU pragma: export
