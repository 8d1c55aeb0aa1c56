#pragma once

#include <memory>
#include <string>

#include "tools/common/job.h"

namespace cohort::tools {

// Adds --bootstrap, whose value StartJob takes.
void AddBootstrapFlag(CommandLine& cli, std::string* target);

// On "mpi" or on a "store"; "auto" goes by the launcher. MPI is loaded only if it is used, so the
// tool starts where there is none.
absl::StatusOr<std::unique_ptr<Job>> StartJob(std::string_view bootstrap, bool share_gpu,
                                              absl::Duration deadline);

}  // namespace cohort::tools
