#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace cohort::tools::nvswitch {

// The real GPU and libraries that the switch is laid over.
struct Machine {
  std::string gpu;      // Its name.
  std::string uuid;     // As NVML writes it.
  std::string visible;  // For CUDA_VISIBLE_DEVICES, to show that GPU alone.
  std::string driver;
  std::string nvml;
};

// Looks at the first visible GPU. The error says why the switch cannot work here.
absl::StatusOr<Machine> Inspect();

}  // namespace cohort::tools::nvswitch
