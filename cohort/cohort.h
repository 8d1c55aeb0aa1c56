// Cohort's C++ API. It needs no MPI; <cohort/mpi.h> adds the MPI bootstrap.
#pragma once

// IWYU pragma: begin_exports
#include "pg/registry.h"
#include "pg/store.h"
#include "topology/config_file.h"
#include "topology/version.h"
// IWYU pragma: end_exports
