#pragma once

#include <array>
#include <vector>

#include "absl/functional/function_ref.h"
#include "topology/members.h"

namespace cohort::internal {

// Every other one of this many axes is the most that Members holds in closed form.
inline constexpr int kMaxAxes = 8;

// A set of a grid's axes, one bit each.
using Axes = unsigned;

template <typename... Each>
constexpr Axes AxesOf(Each... axes) {
  return ((1U << axes) | ...);
}

// A numbering of consecutive ranks by coordinates. A mesh is one grid, and Megatron's layout two.
struct Grid {
  int offset = 0;  // The first rank.
  int count = 0;
  std::array<int, kMaxAxes> size = {};
  std::array<int, kMaxAxes> stride = {};
  std::vector<int> order = {};  // The axes in use, the fastest-varying first.

  // Sets the order, and the strides from it and the sizes.
  void Arrange(std::vector<int> fastest_first);

  int Coordinate(int rank, int axis) const { return (rank - offset) / stride[axis] % size[axis]; }

  // The ranks that differ from `rank` only on `axes`. With the axis `cut` cut into equal `parts`,
  // only those in the rank's part.
  Members Along(Axes axes, int rank, int cut = 0, int parts = 1) const;

  // Visits the groups along `axes` by ascending first member.
  void ForEachGroup(Axes axes, absl::FunctionRef<void(const Members&)> visit) const;
};

}  // namespace cohort::internal
