#pragma once

#include <array>
#include <string_view>

#include "absl/status/statusor.h"
#include "topology/config.h"
#include "topology/grid.h"

// From Megatron's sizes to its two grids.
namespace cohort::internal {

inline constexpr size_t kMaxLevels = 32;  // Of hierarchical_cp.

enum Axis { kTp, kGtp, kCp, kEp, kDp, kPp, kAxisCount };

inline constexpr std::array<std::string_view, kAxisCount> kAxisNames = {"tp", "gtp_remat", "cp",
                                                                        "ep", "dp",        "pp"};

struct Grids {
  Grid dense;
  Grid expert;
};

// Applies the rules of docs/layouts.md in order. An error starts with the rule's name.
absl::StatusOr<Grids> MakeGrids(const LayoutConfig& config);

}  // namespace cohort::internal
