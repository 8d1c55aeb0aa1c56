#include "topology/mesh.h"

#include <cstdint>

#include "absl/strings/str_join.h"
#include "topology/members_math.h"
#include "topology/mesh_rules.h"
#include "topology/names.h"
#include "topology/sizes.h"

// The grid here numbers places in ranks_, which need not be consecutive.
namespace cohort {

absl::StatusOr<Mesh> Mesh::Create(std::vector<MeshAxis> axes, Members ranks) {
  absl::StatusOr<std::vector<MeshAxis>> sized = internal::SizedAxes(std::move(axes), ranks.size());
  if (!sized.ok()) return sized.status();
  return Mesh(*std::move(sized), std::move(ranks));
}

absl::StatusOr<int> Mesh::PlaceOf(int rank) const {
  if (const std::optional<int> place = ranks_.PlaceOf(rank)) return *place;
  return internal::Reject("rank %d is not in the mesh %s; choose from %s", rank, ToString(),
                          ranks_.ToString());
}

absl::StatusOr<std::vector<int>> Mesh::CoordinatesOf(int rank) const {
  const absl::StatusOr<int> place = PlaceOf(rank);
  if (!place.ok()) return place.status();
  const internal::Grid grid = internal::MeshGrid(axes_);
  std::vector<int> coordinates(axes_.size());
  for (const int axis : grid.order) coordinates[axis] = grid.Coordinate(*place, axis);
  return coordinates;
}

absl::StatusOr<int> Mesh::RankAt(absl::Span<const int> coordinates) const {
  const internal::Grid grid = internal::MeshGrid(axes_);
  int place = 0;
  for (const int axis : grid.order) {
    if (coordinates.size() != axes_.size() || coordinates[axis] < 0 ||
        coordinates[axis] >= grid.size[axis]) {
      return internal::Reject(
          "(%s) is not in the mesh %s; give %d coordinates, each from 0 to below its axis's size",
          absl::StrJoin(coordinates, ", "), ToString(), axes_.size());
    }
    place += coordinates[axis] * grid.stride[axis];
  }
  return ranks_[place];
}

absl::StatusOr<std::optional<int>> Mesh::Neighbor(int rank, std::string_view axis, int steps,
                                                  Edge edge) const {
  const absl::StatusOr<Mesh> line = Submesh(axis, rank);
  if (!line.ok()) return line.status();
  if (line->axes_.size() > 1) {
    return internal::Reject("%s names %d axes; a neighbour lies along one", internal::Quoted(axis),
                            line->axes_.size());
  }
  const int size = line->ranks_.size();
  int64_t place = int64_t{*line->ranks_.PlaceOf(rank)} + steps;
  if (edge == kWrap) place = (place % size + size) % size;
  if (place < 0 || place >= size) return std::nullopt;
  return line->ranks_[static_cast<int>(place)];
}

absl::StatusOr<Mesh> Mesh::Submesh(std::string_view axes, int rank) const {
  const absl::StatusOr<internal::Axes> along = internal::ParseAxes(axes_, axes);
  if (!along.ok()) return along.status();
  const absl::StatusOr<int> place = PlaceOf(rank);
  if (!place.ok()) return place.status();
  std::vector<MeshAxis> kept;
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    if ((*along & internal::AxesOf(axis)) != 0) kept.push_back(axes_[axis]);
  }
  return Mesh(std::move(kept),
              MembersMath::Select(ranks_, internal::MeshGrid(axes_).Along(*along, *place)));
}

std::string Mesh::ToString() const { return internal::AxesText(axes_); }

}  // namespace cohort
