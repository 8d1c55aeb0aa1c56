// Cohort's C++ API. It needs no MPI; <cohort/mpi.h> adds the MPI bootstrap.
#pragma once

#if __cplusplus < 202002L
#error "Cohort's C++ API needs C++20. Compile with -std=c++20, or use the C API, <cohort/c_api.h>."
#else
// IWYU pragma: begin_exports
#include "pg/registry.h"
#include "pg/store.h"
#include "topology/config_file.h"
#include "topology/version.h"
// IWYU pragma: end_exports
#endif
