#pragma once

#include <string>
#include <vector>

#include "topology/config.h"

namespace cohort::tools {

// Up to five ways to make a rejected config work with at most `max_world` ranks, those with the
// fewest and smallest changes first. Each is flags to add to the command line, such as "--tp=4".
std::vector<std::string> NearestLayouts(const LayoutConfig& config, int max_world);

}  // namespace cohort::tools
