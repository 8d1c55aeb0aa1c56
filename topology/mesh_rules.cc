#include "topology/mesh_rules.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "topology/layout.h"
#include "topology/names.h"
#include "topology/sizes.h"

namespace cohort::internal {
namespace {

constexpr size_t kLongestAxisName = 64;

absl::Status CheckAxisName(const std::string& name) {
  const bool plain = std::ranges::all_of(
      name, [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.'; });
  if (!plain || name.empty() || name.size() > kLongestAxisName) {
    return Reject("bad-axis: an axis is named %s; use 1 to %d letters, digits, _, - and .",
                  Quoted(name), kLongestAxisName);
  }
  if (name.ends_with(kTwinSuffix)) {
    return Reject("bad-axis: the axis %s ends in %s, as only CPU twins do; rename it", name,
                  kTwinSuffix);
  }
  return absl::OkStatus();
}

absl::Status CheckAxes(const std::vector<MeshAxis>& axes) {
  if (axes.empty() || axes.size() > kMaxAxes) {
    return Reject("bad-axis: the mesh has %d axes; give 1 to %d", axes.size(), kMaxAxes);
  }
  for (const MeshAxis& axis : axes) {
    if (absl::Status status = CheckAxisName(axis.name); !status.ok()) return status;
  }
  for (const auto& [name, size] : axes) {
    if (const auto times = std::ranges::count(axes, name, &MeshAxis::name); times > 1) {
      return Reject(
          "bad-axis: %s is repeated, as %d of the %d axes of the mesh %s; give each its own name",
          name, times, axes.size(), AxesText(axes));
    }
    if (size < 1 && size != -1) {
      return Reject("bad-size: the axis %s has size %d; make it at least 1, or -1 for the rest",
                    name, size);
    }
  }
  return absl::OkStatus();
}

// With 1 for -1.
std::vector<int> GivenSizes(const std::vector<MeshAxis>& axes) {
  std::vector<int> sizes;
  sizes.reserve(axes.size());
  for (const MeshAxis& axis : axes) sizes.push_back(std::max(axis.size, 1));
  return sizes;
}

// Changes of one size, or of the number of ranks, that make a mesh fit.
std::string MeshCures(const std::vector<MeshAxis>& axes, int ranks, bool open) {
  std::vector<std::string> cures;
  for (size_t i = 0; i < axes.size(); ++i) {
    std::vector<int> others = GivenSizes(axes);
    others[i] = 1;
    const int64_t rest = Product(others);
    if (axes[i].size == -1 || ranks % rest != 0) continue;
    const int room = static_cast<int>(ranks / rest);
    cures.push_back(absl::StrCat(axes[i].name, " ",
                                 open ? NearestDivisors(room, axes[i].size) : absl::StrCat(room)));
  }
  const int64_t product = Product(GivenSizes(axes));
  const int64_t below = open ? ranks / product * product : 0;
  if (below + product <= kMaxWorld) {
    cures.push_back(
        absl::StrCat(below > 0 ? absl::StrCat(below, " or ") : "", below + product, " ranks"));
  }
  if (cures.empty()) return absl::StrCat("sizes whose product is ", ranks);
  return absl::StrJoin(cures, ", or ");
}

}  // namespace

absl::StatusOr<std::vector<MeshAxis>> SizedAxes(std::vector<MeshAxis> axes, int ranks) {
  if (absl::Status status = CheckAxes(axes); !status.ok()) return status;
  if (ranks < 1) return Reject("bad-size: the mesh has no ranks; give it at least 1");
  const std::vector<int> sizes = GivenSizes(axes);
  const int64_t product = Product(sizes);
  const auto open = std::ranges::count(axes, -1, &MeshAxis::size);
  if (open > 1) {
    return Reject(
        "mesh-size: %d axes of the mesh %s have size -1, and only one may; give them sizes %s",
        open, AxesText(axes),
        ranks % product == 0
            ? absl::StrFormat("whose product is %d, which the others leave of %d ranks",
                              ranks / product, ranks)
            : absl::StrFormat("so that all multiply to the %d ranks", ranks));
  }
  if (open == 0 ? ranks != product : ranks % product != 0) {
    std::vector<int> shown;
    for (const MeshAxis& axis : axes) {
      if (axis.size != -1) shown.push_back(axis.size);
    }
    return Reject("mesh-size: the sizes of the mesh %s multiply to %s, %s %d ranks; use %s",
                  AxesText(axes), ShowProduct(shown),
                  open == 0 ? "but there are" : "which does not divide the", ranks,
                  MeshCures(axes, ranks, open > 0));
  }
  for (MeshAxis& axis : axes) {
    if (axis.size == -1) axis.size = static_cast<int>(ranks / product);
  }
  return axes;
}

Grid MeshGrid(const std::vector<MeshAxis>& axes, int offset) {
  Grid grid = {.offset = offset, .count = 1};
  std::vector<int> order;
  for (int axis = static_cast<int>(axes.size()) - 1; axis >= 0; --axis) {
    grid.size[axis] = axes[axis].size;
    grid.count *= axes[axis].size;
    order.push_back(axis);
  }
  grid.Arrange(std::move(order));
  return grid;
}

absl::StatusOr<Axes> ParseAxes(const std::vector<MeshAxis>& axes, std::string_view kind) {
  Axes along = 0;
  for (const std::string_view name : absl::StrSplit(kind, '+')) {
    const auto found = std::ranges::find(axes, name, &MeshAxis::name);
    if (found == axes.end()) {
      std::vector<std::string> names;
      names.reserve(axes.size());
      for (const MeshAxis& axis : axes) names.push_back(axis.name);
      const std::string nearest = NearestName(name, names);
      return Reject("bad-group: %s has the unknown axis %s; %sthe mesh %s has %s, which + joins",
                    Quoted(kind), Quoted(name),
                    nearest.empty() ? "" : absl::StrCat("did you mean ", nearest, "? "),
                    AxesText(axes), absl::StrJoin(names, ", "));
    }
    const Axes axis = AxesOf(found - axes.begin());
    if ((along & axis) != 0) {
      return Reject("bad-group: %s repeats %s; name each axis of the mesh %s at most once",
                    Quoted(kind), name, AxesText(axes));
    }
    along |= axis;
  }
  return along;
}

std::string AxesText(const std::vector<MeshAxis>& axes) {
  return absl::StrJoin(axes, ",", [](std::string* out, const MeshAxis& axis) {
    absl::StrAppend(out, axis.name, ":", axis.size);
  });
}

absl::Status CheckOnlyMesh(const LayoutConfig& config) {
  const std::pair<std::string_view, bool> fields[] = {
      {"tp", config.tp != 1},
      {"pp", config.pp != 1},
      {"cp", config.cp != 1},
      {"ep", config.ep != 1},
      {"etp", config.etp.value_or(1) != 1},
      {"order", config.order != LayoutConfig().order},
      {"vpp", config.vpp.has_value()},
      {"optimizer_instances", config.optimizer_instances != 1},
      {"hierarchical_cp", !config.hierarchical_cp.empty()},
      {"hybrid_cp", config.hybrid_cp},
      {"gtp", config.gtp != 1},
      {"egtp", config.egtp != 1},
      {"embedding_ranks", config.embedding_ranks != nullptr},
      {"position_embedding_ranks", config.position_embedding_ranks != nullptr}};
  for (const auto& [name, set] : fields) {
    if (!set) continue;
    return Reject(
        "mesh-with-sizes: %s belongs to Megatron's layouts, and a mesh takes their place; leave "
        "out the one or the other",
        name);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Kind>> MakeMeshKinds(const LayoutConfig& config) {
  if (config.groups.size() > kMaxMeshGroups) {
    return Reject("bad-group: groups has %d entries; use at most %d", config.groups.size(),
                  kMaxMeshGroups);
  }
  std::vector<std::string> names;
  names.reserve(config.mesh.size() + config.groups.size());
  for (const MeshAxis& axis : config.mesh) names.push_back(axis.name);
  names.insert(names.end(), config.groups.begin(), config.groups.end());
  std::vector<Kind> kinds;
  for (const std::string& name : names) {
    const absl::StatusOr<Axes> axes = ParseAxes(config.mesh, name);
    if (!axes.ok()) return axes.status();
    if (std::ranges::count(kinds, name, &Kind::name) > 0) continue;
    kinds.push_back(
        {.name = name, .option_key = "", .axes = *axes, .twin = config.cpu_twins, .lane = name});
  }
  return kinds;
}

}  // namespace cohort::internal
