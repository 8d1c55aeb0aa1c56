#pragma once

#include <memory>
#include <string>

#include "gpu/nccl_settings.h"
#include "pg/backend/backend.h"
#include "pg/options.h"

namespace cohort::internal {

struct OpenedGpu {
  std::shared_ptr<CollectiveBackend> backend;
  std::string name;
  std::string uuid;
  std::string nccl_version;
  absl::Status nvls;   // OK if NCCL will use NVLS on it.
  std::string fabric;  // Names the fabric that joins it to other nodes, if one does.
};

// Opens the NCCL backend on a device. It can block.
absl::StatusOr<OpenedGpu> OpenNcclBackend(int ordinal, const Options& options,
                                          const gpu::NcclEnvironment& environment);

}  // namespace cohort::internal
