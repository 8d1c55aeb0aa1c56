#pragma once

#include <functional>

#include "absl/time/time.h"
#include "pg/options.h"
#include "tools/common/job.h"
#include "tools/doctor/diagnosis.h"
#include "topology/layout.h"

namespace cohort::tools::doctor {

struct Request {
  Options options = {.deadline = absl::Minutes(1)};
  std::string bootstrap = "auto";
  bool share_gpu = false;
  bool trial = true;
  bool slots = false;
};

// Examines this machine and, under a launcher, those of the other ranks. Collective. Rank 0 calls
// `report`, and every rank returns the exit status that it gives. If a rank is stuck or silent, the
// job cannot end in good order, so this ends the process with that status instead.
int Checkup(const Request& request, const internal::Layout& layout, Job& job,
            const std::function<int(const Diagnosis&)>& report);

}  // namespace cohort::tools::doctor
