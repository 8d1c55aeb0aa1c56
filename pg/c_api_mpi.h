// The part of the C API that needs MPI, in libcohort_mpi. See pg/c_api.h and pg/mpi.h.
#pragma once

#include <mpi.h>

#include "pg/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

cohort_error* cohort_mpi_bootstrap(MPI_Comm comm, cohort_bootstrap** bootstrap);
cohort_error* cohort_group_mpi(const cohort_group* group, MPI_Comm* comm);
cohort_error* cohort_borrow_mpi(cohort_registry* registry, MPI_Comm comm, const int* members,
                                size_t member_count, const char* name, const char* site,
                                cohort_group** group);

// For language bindings, which cannot use mpi.h.

// Initializes MPI at the highest thread level that it has, unless that has been done. `started`
// tells whether this call did, and `world` is the Fortran handle of MPI_COMM_WORLD.
cohort_error* cohort_mpi_initialize(bool* started, int* world);
// Finalizes MPI, unless that has been done.
cohort_error* cohort_mpi_finalize(void);
// Takes a Fortran handle, such as mpi4py's Comm.py2f() gives.
cohort_error* cohort_mpi_bootstrap_fortran(int comm, cohort_bootstrap** bootstrap);

#ifdef __cplusplus
}
#endif
