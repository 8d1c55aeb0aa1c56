#pragma once

#include <functional>

#include "absl/time/time.h"
#include "pg/options.h"
#include "tools/doctor/diagnosis.h"
#include "tools/mpi_job.h"
#include "topology/layout.h"

namespace cohort::tools::doctor {

struct Request {
  Options options = {.deadline = absl::Minutes(1)};
  bool share_gpu = false;
  bool trial = true;
  bool slots = false;
};

// Examines this machine and, under mpirun, those of the other ranks. Collective. Rank 0 calls
// `report`, and every rank returns the exit status that it gives. If a rank is stuck or silent, MPI
// cannot be finalized, so this ends the process with that status instead.
int Checkup(const Request& request, const internal::Layout& layout, const MpiJob& job,
            const std::function<int(const Diagnosis&)>& report);

}  // namespace cohort::tools::doctor
