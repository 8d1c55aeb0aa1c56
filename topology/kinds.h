#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "topology/config.h"
#include "topology/megatron.h"

namespace cohort::internal {

// A kind of group. Its groups are those along `axes` in one of the grids, or pieces of them.
struct Kind {
  enum class Piece {
    kWhole,
    kCut,                // `size` consecutive members; the last piece may have fewer.
    kLevel,              // `size` members, `stride` places apart.
    kEmbedding,          // The stages that LayoutConfig::embedding_ranks picks.
    kPositionEmbedding,  // Likewise.
    kInstance,           // The members in one of `size` equal parts of the dp axis.
  };

  std::string name;
  std::string_view option_key;  // Megatron's.
  bool expert = false;
  Axes axes = 0;
  Piece piece = Piece::kWhole;
  int size = 1;
  int stride = 1;
  bool twin = false;  // It has a CPU twin.
  std::string lane = {};
};

// The kinds that a valid config of Megatron's makes, in order of creation. The rest of this file is
// about those kinds too, and not a mesh's.
std::vector<Kind> MakeKinds(const LayoutConfig& config, const Grids& grids);

// The kind that stands in when `kind` is not made, or "".
std::string_view FallbackOf(std::string_view kind);

// The lane of a kind: "pipeline", "gradients", "dispatch", "context", "weights" or "model".
std::string_view LaneOf(std::string_view kind);

// Whether some config of Megatron's makes the kind.
bool IsKind(std::string_view kind);

// Whether Megatron looks the key up in its nccl_communicator_config_path file.
bool IsOptionKey(std::string_view key);

// Refuses, with a suggestion, what is neither an option key nor a kind that some layout makes.
absl::Status CheckGroupKey(std::string_view key);

}  // namespace cohort::internal
