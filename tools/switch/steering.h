#pragma once

#include <string>

// NCCL's ordinary kernels hold the code of every algorithm, so a launch does not show whether it
// would use multicast. They may run only under settings that keep NCCL from choosing it.
namespace cohort::tools::nvswitch {

// Makes those settings in this process's environment, where it has none of its own.
void SteerNccl();

// Why the environment might let NCCL choose NVLS. Empty if it cannot.
std::string SteeringProblem();

}  // namespace cohort::tools::nvswitch
