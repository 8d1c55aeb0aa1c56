#pragma once

#include <string>

#include "gpu/device.h"
#include "gpu/nccl_settings.h"

namespace cohort::gpu {

// Names the NVLink fabric that joins this GPU to those of other nodes, as NCCL tells it: by NVML's
// cluster and clique. Empty if there is none, or if NCCL would not use it. NVML can block.
std::string FabricOf(const Device& device, const NcclEnvironment& environment);

}  // namespace cohort::gpu
