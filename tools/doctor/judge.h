#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/doctor/diagnosis.h"

namespace cohort::tools::doctor {

// What one rank has found out, by the names in docs/doctor.md. Nothing else leaves a rank.
using Facts = std::map<std::string, std::string>;

// In front of an environment variable's name.
inline constexpr char kSetting[] = "setting.";

// What NCCL keeps open for each communicator, as measured on NCCL 2.28.
inline constexpr int kDescriptorsForEachCommunicator = 14;

// Compares and weighs the facts of all ranks, in their order.
Diagnosis Judge(const std::vector<Facts>& all);

}  // namespace cohort::tools::doctor
