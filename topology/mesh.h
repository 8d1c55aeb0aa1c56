#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "topology/config.h"
#include "topology/members.h"

namespace cohort {

// Ranks arranged along named axes, from the slowest to the fastest, as in PyTorch's DeviceMesh.
// It is only arithmetic, and holds no group: LayoutConfig::mesh makes those, and Registry::mesh
// gives the live one. Immutable. See docs/meshes.md.
class Mesh {
 public:
  enum Edge { kStop, kWrap };

  // Refuses what LayoutConfig::mesh would be refused for.
  static absl::StatusOr<Mesh> Create(std::vector<MeshAxis> axes, Members ranks);

  // No size is -1 here.
  const std::vector<MeshAxis>& axes() const { return axes_; }
  const Members& ranks() const { return ranks_; }

  // One for each axis.
  absl::StatusOr<std::vector<int>> CoordinatesOf(int rank) const;
  absl::StatusOr<int> RankAt(absl::Span<const int> coordinates) const;

  // The rank that lies `steps` further along an axis, or back for a negative number. Past the
  // edge there is none, unless the axis wraps round.
  absl::StatusOr<std::optional<int>> Neighbor(int rank, std::string_view axis, int steps,
                                              Edge edge = kStop) const;

  // The mesh of some axes, such as "replica+shard", that holds `rank`. The axes keep this mesh's
  // order, and its ranks are the members of the rank's group along them.
  absl::StatusOr<Mesh> Submesh(std::string_view axes, int rank) const;

  // Such as "replica:2,shard:4".
  std::string ToString() const;

  friend bool operator==(const Mesh&, const Mesh&) = default;

 private:
  Mesh(std::vector<MeshAxis> axes, Members ranks)
      : axes_(std::move(axes)), ranks_(std::move(ranks)) {}

  absl::StatusOr<int> PlaceOf(int rank) const;

  std::vector<MeshAxis> axes_;
  Members ranks_;
};

}  // namespace cohort
