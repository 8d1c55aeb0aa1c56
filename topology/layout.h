#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "topology/config.h"
#include "topology/members.h"
#include "topology/mesh.h"

namespace cohort::internal {

// Follows a kind in the name of its CPU twin.
inline constexpr std::string_view kTwinSuffix = "-cpu";

// A config that passed every rule, and the rank groups that follow from it. Immutable.
class Layout {
 public:
  // A rejection is InvalidArgument, and its message starts with the rule's name. Calls the
  // config's stage rules, if any, once for each pipeline, and never again.
  static absl::StatusOr<Layout> Create(LayoutConfig config);

  const LayoutConfig& config() const;

  // The ranks that the layout covers.
  Members ranks() const;

  // The config's mesh, or for Megatron's sizes the dense grid, over ranks().
  Mesh mesh() const;

  // The kinds that are made, in order of creation.
  const std::vector<std::string>& kinds() const;

  // The kind that answers a lookup: itself if it is made, else its fallback or the mesh's kind
  // along the same axes, if there is one. Also takes the names of CPU twins.
  std::optional<std::string> Resolve(std::string_view kind) const;

  // Whether a made kind has a CPU twin.
  bool HasTwin(std::string_view kind) const;

  // The lane of a made kind or twin.
  std::string_view LaneOf(std::string_view kind) const;

  // A made kind's options, checked: those under its name, laid over those under its option key.
  GroupOptions OptionsOf(std::string_view kind) const;

  // The group of a made kind or twin that holds the rank, in closed form.
  std::optional<Members> GroupOf(std::string_view kind, int rank) const;

  // Every group of a made kind, with groups and members in Megatron's order.
  std::vector<std::vector<int>> AllGroups(std::string_view kind) const;

  // Every setting as text by field name, equal on two ranks when they mean the same layout.
  std::map<std::string, std::string> Describe() const;

 private:
  struct State;

  explicit Layout(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace cohort::internal
