// Questions about a layout, which need no registry.
#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "pg/c/handles.h"
#include "topology/config_file.h"
#include "topology/kinds.h"
#include "topology/layout.h"
#include "topology/options.h"

namespace cohort::internal {
namespace {

absl::StatusOr<Layout> CheckedLayout(const char* layout, int world) {
  COHORT_ASSIGN_OR_RETURN(LayoutConfig config, ParseConfig(Text(layout, "{}")));
  config.world = config.world.value_or(world);
  return Layout::Create(std::move(config));
}

absl::StatusOr<Members> GroupOfKind(const Layout& layout, const std::string& kind, int rank) {
  if (const std::optional<std::string> made = layout.Resolve(kind)) {
    return layout.GroupOf(*made, rank).value_or(Members());
  }
  if (layout.config().mesh.empty()) {
    return absl::NotFoundError("this layout makes no group of kind \"" + kind +
                               "\"; docs/layouts.md lists the kinds");
  }
  const bool inside = layout.ranks().Contains(rank);
  COHORT_ASSIGN_OR_RETURN(const Mesh part,
                          layout.mesh().Submesh(kind, inside ? rank : layout.ranks()[0]));
  return inside ? part.ranks() : Members();
}

absl::Status HandOutNumbers(const std::vector<int>& from, int* to, size_t capacity, size_t* count) {
  COHORT_REQUIRE(count);
  std::copy_n(from.begin(), std::min(from.size(), capacity), to);
  *count = from.size();
  return absl::OkStatus();
}

Json OptionsJson(const GroupOptions& options) {
  Json json = {{"net_name", options.net_name},
               {"high_priority_stream", options.high_priority_stream},
               {"sharp", options.sharp},
               {"name", options.name},
               {"nvls_priority", options.nvls_priority}};
  for (const NumericOption& option : kNumericOptions) {
    if (const std::optional<int> value = options.*option.field) json[option.name] = *value;
  }
  return json;
}

}  // namespace
}  // namespace cohort::internal

using namespace cohort;            // NOLINT(google-build-using-namespace)
using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_layout_group(const char* layout, int world, const char* kind, int rank,
                                  int* members, size_t capacity, size_t* count) {
  return Guard([&] {
    if (capacity > 0) COHORT_REQUIRE(members);
    COHORT_ASSIGN_OR_RETURN(const Layout checked, CheckedLayout(layout, world));
    COHORT_ASSIGN_OR_RETURN(const Members group, GroupOfKind(checked, Text(kind), rank));
    return HandOutNumbers(group.ToVector(), members, capacity, count);
  });
}

cohort_error* cohort_layout_lane(const char* kind, char** lane) {
  return Guard([&] {
    const std::string name = Text(kind);
    COHORT_RETURN_IF_ERROR(CheckGroupKey(name));
    return HandOutText(LaneOf(name), lane);
  });
}

cohort_error* cohort_layout_describe(const char* layout, int world, char** json) {
  return Guard([&] {
    COHORT_ASSIGN_OR_RETURN(const Layout checked, CheckedLayout(layout, world));
    Json all = {{"is_mesh", !checked.config().mesh.empty()}};
    const Mesh mesh = checked.mesh();
    for (const MeshAxis& axis : mesh.axes()) {
      all["axes"].push_back({{"name", axis.name}, {"size", axis.size}});
    }
    for (const std::string& kind : checked.kinds()) {
      all["kinds"][kind] = {{"lane", checked.LaneOf(kind)},
                            {"options", OptionsJson(checked.OptionsOf(kind))}};
    }
    return HandOutText(ToText(all), json);
  });
}

cohort_error* cohort_layout_coordinates(const char* layout, int world, int rank, int* coordinates,
                                        size_t capacity, size_t* count) {
  return Guard([&] {
    if (capacity > 0) COHORT_REQUIRE(coordinates);
    COHORT_ASSIGN_OR_RETURN(const Layout checked, CheckedLayout(layout, world));
    COHORT_ASSIGN_OR_RETURN(const std::vector<int> found, checked.mesh().CoordinatesOf(rank));
    return HandOutNumbers(found, coordinates, capacity, count);
  });
}

cohort_error* cohort_layout_neighbor(const char* layout, int world, int rank, const char* axis,
                                     int steps, bool wrap, int* neighbor) {
  return Guard([&] {
    COHORT_REQUIRE(neighbor);
    COHORT_ASSIGN_OR_RETURN(const Layout checked, CheckedLayout(layout, world));
    COHORT_ASSIGN_OR_RETURN(
        const std::optional<int> found,
        checked.mesh().Neighbor(rank, Text(axis), steps, wrap ? Mesh::kWrap : Mesh::kStop));
    *neighbor = found.value_or(-1);
    return absl::OkStatus();
  });
}
