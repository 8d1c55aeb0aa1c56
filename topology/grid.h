#pragma once

#include <array>

#include "absl/status/statusor.h"
#include "topology/config.h"
#include "topology/members.h"

namespace cohort::internal {

inline constexpr int kMaxWorld = 1 << 21;
inline constexpr size_t kMaxLevels = 32;  // Of hierarchical_cp.

enum Axis { kTp, kGtp, kCp, kEp, kDp, kPp, kAxisCount };

// A set of axes, one bit each.
using Axes = unsigned;

template <typename... Each>
constexpr Axes AxesOf(Each... axes) {
  return ((1U << axes) | ...);
}

// One numbering of a layout's ranks by six coordinates.
struct Grid {
  int offset = 0;
  int count = 0;
  std::array<Axis, kAxisCount> order = {};  // The fastest-varying first.
  std::array<int, kAxisCount> size = {};
  std::array<int, kAxisCount> stride = {};

  int Coordinate(int rank, Axis axis) const { return (rank - offset) / stride[axis] % size[axis]; }

  // The ranks that differ from `rank` only on `axes`. With the dp axis cut into `dp_parts` equal
  // parts, only those in the rank's part.
  Members Along(Axes axes, int rank, int dp_parts = 1) const;
};

struct Grids {
  Grid dense;
  Grid expert;
};

// Applies the rules of docs/layouts.md in order. An error starts with the rule's name.
absl::StatusOr<Grids> MakeGrids(const LayoutConfig& config);

}  // namespace cohort::internal
