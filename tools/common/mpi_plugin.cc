// The entry of libcohort-tools-mpi.so, which holds all that a tool has of MPI.

#include "tools/common/mpi_job.h"

extern "C" void cohort_start_mpi_job(bool share_gpu, const absl::Duration* deadline,
                                     absl::StatusOr<std::unique_ptr<cohort::tools::Job>>* job) {
  *job = cohort::tools::MpiJob::Start(share_gpu, *deadline);
}
