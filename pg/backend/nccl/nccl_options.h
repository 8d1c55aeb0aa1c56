#pragma once

#include "absl/status/status.h"
#include "gpu/nccl.h"
#include "topology/config.h"

namespace cohort::internal {

// Sets the fields of `config` that a group's options decide. Refuses an option that NCCL of this
// version would ignore. `config` then points into `options`.
absl::Status ApplyOptions(const GroupOptions& options, int version, gpu::NcclConfig& config);

}  // namespace cohort::internal
