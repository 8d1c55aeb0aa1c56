#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "topology/config.h"
#include "topology/grid.h"
#include "topology/kinds.h"

// From a mesh to its grid and its kinds. An error starts with a rule's name of docs/meshes.md.
namespace cohort::internal {

inline constexpr size_t kMaxMeshGroups = 247;  // All that kMaxAxes have.

// Checks a mesh's names and sizes against its number of ranks, and works out the size of -1.
absl::StatusOr<std::vector<MeshAxis>> SizedAxes(std::vector<MeshAxis> axes, int ranks);

// Of axes that SizedAxes gave. They are numbered in their order.
Grid MeshGrid(const std::vector<MeshAxis>& axes, int offset = 0);

// The axes that a kind such as "replica+shard" names.
absl::StatusOr<Axes> ParseAxes(const std::vector<MeshAxis>& axes, std::string_view kind);

// As --mesh takes them, such as "replica:2,shard:-1".
std::string AxesText(const std::vector<MeshAxis>& axes);

// Refuses what only Megatron's layouts have.
absl::Status CheckOnlyMesh(const LayoutConfig& config);

// One kind for each axis, and then one for each of `groups`.
absl::StatusOr<std::vector<Kind>> MakeMeshKinds(const LayoutConfig& config);

}  // namespace cohort::internal
