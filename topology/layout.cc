#include "topology/layout.h"

#include <algorithm>
#include <exception>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "topology/grid.h"
#include "topology/kinds.h"
#include "topology/members_math.h"
#include "topology/names.h"
#include "topology/options.h"

namespace cohort::internal {
namespace {

using enum Kind::Piece;

// The stages that a rule picks, by a pipeline's first rank. An entry holds until the next one.
using StagePicks = std::map<int, Members>;

// Visits the groups along `axes` by ascending first member.
template <typename Visit>
void ForEachGroup(const Grid& grid, Axes axes, Visit visit) {
  for (int rank = grid.offset; rank < grid.offset + grid.count; ++rank) {
    const bool first = std::all_of(grid.order.begin(), grid.order.end(), [&](Axis axis) {
      return (axes & AxesOf(axis)) == 0 || grid.Coordinate(rank, axis) == 0;
    });
    if (first) visit(grid.Along(axes, rank));
  }
}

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
  ForEachGroup(grid, AxesOf(kPp), [&](const Members& pipeline) {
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

// The options of each kind.
absl::StatusOr<std::vector<GroupOptions>> ResolveOptions(const LayoutConfig& config,
                                                         const std::vector<Kind>& kinds) {
  for (const auto& [key, options] : config.group_options) {
    if (const absl::Status known = CheckGroupKey(key); !known.ok()) return BadOption("", known);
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
  Grids grids;
  std::vector<Kind> kinds;
  std::vector<std::string> names;     // Of `kinds`.
  std::vector<GroupOptions> options;  // Likewise.
  StagePicks embedding;
  StagePicks position_embedding;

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
        return GridOf(kind).Along(kind.axes, whole[place], kind.size);
    }
    return whole;
  }
};

absl::StatusOr<Layout> Layout::Create(LayoutConfig config) {
  const absl::StatusOr<Grids> grids = MakeGrids(config);
  if (!grids.ok()) return grids.status();
  auto state = std::make_shared<State>();
  state->grids = *grids;
  state->kinds = MakeKinds(config, *grids);
  for (const Kind& kind : state->kinds) state->names.push_back(kind.name);

  absl::StatusOr<std::vector<GroupOptions>> options = ResolveOptions(config, state->kinds);
  if (!options.ok()) return options.status();
  state->options = *std::move(options);

  const Members first = Members::Range(0, 1);
  absl::StatusOr<StagePicks> picks =
      PickStages(grids->dense, "embedding_ranks", config.embedding_ranks,
                 MembersMath::Repeat(first, 2, config.pp - 1));
  if (!picks.ok()) return picks.status();
  state->embedding = *std::move(picks);
  picks =
      PickStages(grids->dense, "position_embedding_ranks", config.position_embedding_ranks, first);
  if (!picks.ok()) return picks.status();
  state->position_embedding = *std::move(picks);

  state->config = std::move(config);
  return Layout(std::move(state));
}

const LayoutConfig& Layout::config() const { return state_->config; }

Members Layout::ranks() const {
  return Members::Range(state_->grids.dense.offset, state_->grids.dense.count);
}

const std::vector<std::string>& Layout::kinds() const { return state_->names; }

std::optional<std::string> Layout::Resolve(std::string_view kind) const {
  if (state_->Find(kind) != nullptr) return std::string(kind);
  const bool twin = absl::ConsumeSuffix(&kind, kTwinSuffix);
  if (state_->Find(kind) != nullptr) return std::nullopt;  // Made, but without a twin.
  std::string fallback = absl::StrCat(FallbackOf(kind), twin ? kTwinSuffix : "");
  if (state_->Find(fallback) == nullptr) return std::nullopt;
  return fallback;
}

bool Layout::HasTwin(std::string_view kind) const {
  const Kind* found = state_->Find(kind);
  return found != nullptr && found->twin && found->name == kind;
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
    ForEachGroup(grid, AxesOf(kTp, kEp, kPp), [&](const Members& model) {
      if (groups.empty() || std::ssize(groups.back()) == grid.count / found->size) {
        groups.emplace_back();
      }
      for (int place = 0; place < model.size(); ++place) groups.back().push_back(model[place]);
    });
    return groups;
  }
  ForEachGroup(grid, found->axes, [&](const Members& whole) {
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
      {"cpu_twins", c.cpu_twins ? "true" : "false"}};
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
