#pragma once

#include <memory>

#include "tools/common/job.h"

namespace cohort::tools {

// A job on the store that the environment gives. It returns once all ranks have come.
absl::StatusOr<std::unique_ptr<Job>> StartStoreJob(bool share_gpu, absl::Duration deadline);

}  // namespace cohort::tools
