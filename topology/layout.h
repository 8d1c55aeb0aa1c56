#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "topology/config.h"
#include "topology/members.h"

namespace cohort::internal {

// A config that passed every rule, and the rank groups that follow from it. Immutable.
class Layout {
 public:
  // A rejection is InvalidArgument, and its message starts with the rule's name.
  static absl::StatusOr<Layout> Create(LayoutConfig config);

  const LayoutConfig& config() const;

  // The kinds that are made, in order of creation.
  const std::vector<std::string>& kinds() const;

  // The kind that answers a lookup: itself if it is made, else its fallback, if it has one. Also
  // takes the names of CPU twins.
  std::optional<std::string> Resolve(std::string_view kind) const;

  // The group of a made kind that holds the rank, in closed form.
  std::optional<Members> GroupOf(std::string_view kind, int rank) const;

  // Every group of a made kind, with groups and members in Megatron's order.
  std::vector<std::vector<int>> AllGroups(std::string_view kind) const;

  // Every setting as text by field name, equal on two ranks when they mean the same layout.
  std::map<std::string, std::string> Describe() const;
};

}  // namespace cohort::internal
