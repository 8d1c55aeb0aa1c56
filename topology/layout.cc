#include "topology/layout.h"

#include <algorithm>
#include <exception>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "topology/kinds.h"
#include "topology/members_math.h"
#include "topology/mesh_rules.h"
#include "topology/names.h"
#include "topology/options.h"
#include "topology/sizes.h"

namespace cohort::internal {
namespace {

using enum Kind::Piece;

// The stages that a rule picks, by a pipeline's first rank. An entry holds until the next one.
using StagePicks = std::map<int, Members>;

absl::StatusOr<Members> ApplyRule(const LayoutConfig::StageRule& rule, const Members& pipeline) {
  std::vector<int> picked;
  try {
    picked = rule(pipeline.ToVector());
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("it threw ", Quoted(error.what())));
  } catch (...) {
    return absl::InvalidArgumentError("it threw");
  }
  if (const absl::StatusOr<Members> ranks = Members::Of(picked); !ranks.ok()) return ranks.status();
  for (int& rank : picked) {
    const std::optional<int> stage = pipeline.PlaceOf(rank);
    if (!stage) {
      return absl::InvalidArgumentError(
          absl::StrCat("it picked rank ", rank, "; pick only ranks of that pipeline"));
    }
    rank = *stage;
  }
  return Members::Of(picked);
}

absl::StatusOr<StagePicks> PickStages(const Grid& grid, std::string_view field,
                                      const LayoutConfig::StageRule& rule, const Members& usual) {
  if (!rule) return StagePicks{{grid.offset, usual}};
  StagePicks picks;
  absl::Status status;
  grid.ForEachGroup(AxesOf(kPp), [&](const Members& pipeline) {
    if (!status.ok()) return;
    const absl::StatusOr<Members> stages = ApplyRule(rule, pipeline);
    if (!stages.ok()) {
      status = absl::InvalidArgumentError(
          absl::StrCat("bad-stage-rule: ", field, " failed for the pipeline of ranks ",
                       pipeline.ToString(), ": ", stages.status().message()));
    } else if (picks.empty() || picks.rbegin()->second != *stages) {
      picks.emplace(pipeline[0], *stages);
    }
  });
  if (!status.ok()) return status;
  return picks;
}

std::string DescribePicks(const StagePicks& picks) {
  uint64_t digest = 0;
  for (const auto& [first, stages] : picks) {
    digest = (digest * 31 + first) * 1099511628211U + MembersMath::Fingerprint(stages);
  }
  const Members& stages = picks.begin()->second;
  std::string text = absl::StrCat("stages ", stages.ToString());
  constexpr int kShownInFull = 16;
  if (picks.size() == 1 && stages.size() <= kShownInFull) return text;
  return absl::StrCat(text, " in the first pipeline, digest ", absl::Hex(digest));
}

absl::Status BadOption(std::string_view where, const absl::Status& status) {
  return absl::InvalidArgumentError(
      absl::StrCat("bad-option: in group_options", where, ", ", status.message()));
}

// A mesh's settings may name only the kinds that it makes.
absl::Status CheckMeshKey(std::string_view key, const std::vector<Kind>& kinds) {
  if (std::ranges::count(kinds, key, &Kind::name) > 0) return absl::OkStatus();
  const auto name = [](std::string* out, const Kind& kind) { out->append(kind.name); };
  return Reject("%s is not a kind of this mesh; name one of %s, or add it to groups", Quoted(key),
                absl::StrJoin(kinds, ", ", name));
}

absl::Status ApplyLanes(const LayoutConfig& config, std::vector<Kind>& kinds) {
  for (const auto& [key, lane] : config.lanes) {
    if (config.mesh.empty() && !IsKind(key)) {
      return Reject("bad-lane: in lanes, %s is not a group kind; docs/layouts.md lists them",
                    Quoted(key));
    }
    if (const absl::Status known = CheckMeshKey(key, kinds); !config.mesh.empty() && !known.ok()) {
      return Reject("bad-lane: in lanes, %s", known.message());
    }
    if (lane.empty()) return Reject("bad-lane: the lane of %s is empty; give it a name", key);
    const auto kind = std::ranges::find(kinds, key, &Kind::name);
    if (kind != kinds.end()) kind->lane = lane;
  }
  return absl::OkStatus();
}

// The options of each kind.
absl::StatusOr<std::vector<GroupOptions>> ResolveOptions(const LayoutConfig& config,
                                                         const std::vector<Kind>& kinds) {
  for (const auto& [key, options] : config.group_options) {
    const absl::Status known = config.mesh.empty() ? CheckGroupKey(key) : CheckMeshKey(key, kinds);
    if (!known.ok()) return BadOption("", known);
    if (const auto checked = CheckedOptions(options); !checked.ok()) {
      return BadOption(" for " + key, checked.status());
    }
  }
  std::vector<GroupOptions> resolved;
  resolved.reserve(kinds.size());
  for (const Kind& kind : kinds) {
    GroupOptions options;
    for (const std::string& key : {std::string(kind.option_key), kind.name}) {
      if (const auto found = config.group_options.find(key); found != config.group_options.end()) {
        options = Overlay(std::move(options), found->second);
      }
    }
    absl::StatusOr<GroupOptions> checked = CheckedOptions(std::move(options));
    if (!checked.ok()) return BadOption(" for " + kind.name, checked.status());
    resolved.push_back(*std::move(checked));
  }
  return resolved;
}

}  // namespace

struct Layout::State {
  LayoutConfig config;
  Grids grids;                 // A mesh has only the dense one.
  std::vector<MeshAxis> axes;  // Of the dense grid, slowest first.
  std::vector<Kind> kinds;
  std::vector<std::string> names;     // Of `kinds`.
  std::vector<GroupOptions> options;  // Likewise.
  StagePicks embedding;
  StagePicks position_embedding;

  // These two apply the config's rules, and fill in the grids and the kinds.
  absl::Status FromMesh() {
    const absl::StatusOr<Members> ranks = RanksOf(config);
    if (!ranks.ok()) return ranks.status();
    if (absl::Status alone = CheckOnlyMesh(config); !alone.ok()) return alone;
    absl::StatusOr<std::vector<MeshAxis>> sized = SizedAxes(config.mesh, ranks->size());
    if (!sized.ok()) return sized.status();
    axes = *std::move(sized);
    grids.dense = MeshGrid(axes, config.rank_offset);
    absl::StatusOr<std::vector<Kind>> made = MakeMeshKinds(config);
    if (!made.ok()) return made.status();
    kinds = *std::move(made);
    return absl::OkStatus();
  }

  absl::Status FromSizes() {
    if (!config.groups.empty()) {
      return Reject("bad-group: groups names %s, but there is no mesh; give one, or leave it out",
                    Quoted(config.groups[0]));
    }
    const absl::StatusOr<Grids> made = MakeGrids(config);
    if (!made.ok()) return made.status();
    grids = *made;
    kinds = MakeKinds(config, grids);
    for (int place = kAxisCount - 1; place >= 0; --place) {
      const int axis = grids.dense.order[place];
      if (axis != kEp) axes.push_back({std::string(kAxisNames[axis]), grids.dense.size[axis]});
    }
    return absl::OkStatus();
  }

  absl::Status ApplyStageRules() {
    const Members first = Members::Range(0, 1);
    absl::StatusOr<StagePicks> picks =
        PickStages(grids.dense, "embedding_ranks", config.embedding_ranks,
                   MembersMath::Repeat(first, 2, config.pp - 1));
    if (!picks.ok()) return picks.status();
    embedding = *std::move(picks);
    picks =
        PickStages(grids.dense, "position_embedding_ranks", config.position_embedding_ranks, first);
    if (!picks.ok()) return picks.status();
    position_embedding = *std::move(picks);
    return absl::OkStatus();
  }

  // The kind that stands in for one that is not made, or "".
  std::string_view StandIn(std::string_view name) const {
    if (config.mesh.empty()) return FallbackOf(name);
    const absl::StatusOr<Axes> along = ParseAxes(axes, name);
    const auto same = along.ok() ? std::ranges::find(kinds, *along, &Kind::axes) : kinds.end();
    return same != kinds.end() ? same->name : std::string_view();
  }

  const Kind* Find(std::string_view name) const {
    const bool twin = absl::ConsumeSuffix(&name, kTwinSuffix);
    for (const Kind& kind : kinds) {
      if (kind.name == name) return twin && !kind.twin ? nullptr : &kind;
    }
    return nullptr;
  }

  const Grid& GridOf(const Kind& kind) const { return kind.expert ? grids.expert : grids.dense; }

  // The piece of `whole` that holds the member at `place`; for a stage rule, its only piece.
  Members PieceOf(const Kind& kind, const Members& whole, int place) const {
    switch (kind.piece) {
      case kWhole:
        break;
      case kCut: {
        const int first = place - place % kind.size;
        return MembersMath::Select(
            whole, Members::Range(first, std::min(kind.size, whole.size() - first)));
      }
      case kLevel: {
        const int first = place - place / kind.stride % kind.size * kind.stride;
        return MembersMath::Select(
            whole, MembersMath::Repeat(Members::Range(first, 1), kind.size, kind.stride));
      }
      case kEmbedding:
      case kPositionEmbedding: {
        const StagePicks& picks = kind.piece == kEmbedding ? embedding : position_embedding;
        return MembersMath::Select(whole, std::prev(picks.upper_bound(whole[0]))->second);
      }
      case kInstance:
        return GridOf(kind).Along(kind.axes, whole[place], kDp, kind.size);
    }
    return whole;
  }
};

absl::StatusOr<Layout> Layout::Create(LayoutConfig config) {
  auto state = std::make_shared<State>();
  state->config = std::move(config);
  absl::Status status = state->config.mesh.empty() ? state->FromSizes() : state->FromMesh();
  if (status.ok()) status = ApplyLanes(state->config, state->kinds);
  if (!status.ok()) return status;
  for (const Kind& kind : state->kinds) state->names.push_back(kind.name);

  absl::StatusOr<std::vector<GroupOptions>> options = ResolveOptions(state->config, state->kinds);
  if (!options.ok()) return options.status();
  state->options = *std::move(options);
  if (status = state->ApplyStageRules(); !status.ok()) return status;
  return Layout(std::move(state));
}

const LayoutConfig& Layout::config() const { return state_->config; }

Members Layout::ranks() const {
  return Members::Range(state_->grids.dense.offset, state_->grids.dense.count);
}

Mesh Layout::mesh() const { return *Mesh::Create(state_->axes, ranks()); }

const std::vector<std::string>& Layout::kinds() const { return state_->names; }

std::optional<std::string> Layout::Resolve(std::string_view kind) const {
  if (state_->Find(kind) != nullptr) return std::string(kind);
  const bool twin = absl::ConsumeSuffix(&kind, kTwinSuffix);
  if (state_->Find(kind) != nullptr) return std::nullopt;  // Made, but without a twin.
  std::string fallback = absl::StrCat(state_->StandIn(kind), twin ? kTwinSuffix : "");
  if (state_->Find(fallback) == nullptr) return std::nullopt;
  return fallback;
}

bool Layout::HasTwin(std::string_view kind) const {
  const Kind* found = state_->Find(kind);
  return found != nullptr && found->twin && found->name == kind;
}

std::string_view Layout::LaneOf(std::string_view kind) const {
  const Kind* found = state_->Find(kind);
  return found != nullptr ? found->lane : std::string_view();
}

GroupOptions Layout::OptionsOf(std::string_view kind) const {
  const Kind* found = state_->Find(kind);
  if (found == nullptr || found->name != kind) return {};
  return state_->options[found - state_->kinds.data()];
}

std::optional<Members> Layout::GroupOf(std::string_view kind, int rank) const {
  const Kind* found = state_->Find(kind);
  if (found == nullptr || !ranks().Contains(rank)) return std::nullopt;
  const Members whole = state_->GridOf(*found).Along(found->axes, rank);
  Members piece = state_->PieceOf(*found, whole, *whole.PlaceOf(rank));
  if (!piece.Contains(rank)) return std::nullopt;
  return piece;
}

std::vector<std::vector<int>> Layout::AllGroups(std::string_view kind) const {
  std::vector<std::vector<int>> groups;
  const Kind* found = state_->Find(kind);
  if (found == nullptr) return groups;
  const Grid& grid = state_->GridOf(*found);
  if (found->piece == kInstance && config().gtp == 1 && config().egtp == 1) {
    // Megatron joins model-parallel groups end to end here, and does not sort the result.
    grid.ForEachGroup(AxesOf(kTp, kEp, kPp), [&](const Members& model) {
      if (groups.empty() || std::ssize(groups.back()) == grid.count / found->size) {
        groups.emplace_back();
      }
      for (int place = 0; place < model.size(); ++place) groups.back().push_back(model[place]);
    });
    return groups;
  }
  grid.ForEachGroup(found->axes, [&](const Members& whole) {
    for (int place = 0; place < whole.size(); ++place) {
      const Members piece = state_->PieceOf(*found, whole, place);
      if (!piece.empty() && piece[0] == whole[place]) groups.push_back(piece.ToVector());
    }
  });
  return groups;
}

std::map<std::string, std::string> Layout::Describe() const {
  const LayoutConfig& c = config();
  std::map<std::string, std::string> fields = {
      {"world", absl::StrCat(*c.world)},
      {"tp", absl::StrCat(c.tp)},
      {"pp", absl::StrCat(c.pp)},
      {"cp", absl::StrCat(c.cp)},
      {"ep", absl::StrCat(c.ep)},
      {"etp", absl::StrCat(c.etp.value_or(c.tp))},
      {"order", c.order},
      {"vpp", c.vpp ? absl::StrCat(*c.vpp) : "unset"},
      {"optimizer_instances", absl::StrCat(c.optimizer_instances)},
      {"hierarchical_cp", absl::StrCat("[", absl::StrJoin(c.hierarchical_cp, ", "), "]")},
      {"hybrid_cp", c.hybrid_cp ? "true" : "false"},
      {"gtp", absl::StrCat(c.gtp)},
      {"egtp", absl::StrCat(c.egtp)},
      {"local_world", absl::StrCat(ranks().size())},
      {"rank_offset", absl::StrCat(c.rank_offset)},
      {"embedding_ranks", DescribePicks(state_->embedding)},
      {"position_embedding_ranks", DescribePicks(state_->position_embedding)},
      {"cpu_twins", c.cpu_twins ? "true" : "false"},
      {"mesh", c.mesh.empty() ? "none" : AxesText(state_->axes)},
      {"groups", c.groups.empty() ? "none" : absl::StrJoin(c.groups, ", ")},
      {"lanes",
       c.lanes.empty() ? "usual" : absl::StrJoin(c.lanes, ", ", absl::PairFormatter(":"))}};
  // A communicator's name serves only each rank's own logs, so it may differ.
  std::vector<std::string> options;
  for (size_t i = 0; i < state_->kinds.size(); ++i) {
    std::string text = SharingKey(state_->options[i]);
    if (const int priority = state_->options[i].nvls_priority; priority != 0) {
      absl::StrAppend(&text, text.empty() ? "" : " ", "nvls_priority=", priority);
    }
    if (!text.empty()) options.push_back(absl::StrCat(state_->names[i], ": ", text));
  }
  fields["group_options"] = options.empty() ? "none" : absl::StrJoin(options, "; ");
  return fields;
}

}  // namespace cohort::internal
