#include "topology/grid.h"

#include <algorithm>
#include <utility>

#include "topology/members_math.h"

namespace cohort::internal {

void Grid::Arrange(std::vector<int> fastest_first) {
  order = std::move(fastest_first);
  int step = 1;
  for (const int axis : order) {
    stride[axis] = step;
    step *= size[axis];
  }
}

Members Grid::Along(Axes axes, int rank, int cut, int parts) const {
  std::array<int, kMaxAxes> extent = size;
  extent[cut] /= parts;
  int first = rank;
  for (const int axis : order) {
    if ((axes & AxesOf(axis)) == 0) extent[axis] = 1;
    first -= Coordinate(rank, axis) % extent[axis] * stride[axis];
  }
  Members members = Members::Range(first, 1);
  for (const int axis : order) members = MembersMath::Repeat(members, extent[axis], stride[axis]);
  return members;
}

void Grid::ForEachGroup(Axes axes, absl::FunctionRef<void(const Members&)> visit) const {
  for (int rank = offset; rank < offset + count; ++rank) {
    const bool first = std::ranges::all_of(
        order, [&](int axis) { return (axes & AxesOf(axis)) == 0 || Coordinate(rank, axis) == 0; });
    if (first) visit(Along(axes, rank));
  }
}

}  // namespace cohort::internal
