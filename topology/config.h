#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace cohort {

// The commonest group kinds. docs/layouts.md lists them all.
inline constexpr std::string_view kTensor = "tp";
inline constexpr std::string_view kPipeline = "pp";
inline constexpr std::string_view kData = "dp";
inline constexpr std::string_view kContext = "cp";
inline constexpr std::string_view kExpert = "ep";

// Which groups of equal members and options share a communicator.
enum class Sharing {
  kLanes,  // Those in one lane, so that roles which a trainer overlaps stay apart.
  kAll,    // All of them: the fastest cycle, for test suites.
  kNone,
};

// NCCL's settings for one group. What is unset keeps NCCL's default.
struct GroupOptions {
  std::optional<int> min_ctas = {};
  std::optional<int> max_ctas = {};
  std::optional<int> cga_cluster_size = {};
  std::string net_name = {};          // "IB" or "Socket", in any letter case.
  bool high_priority_stream = false;  // For Group::stream().
  bool sharp = false;
  // The communicator's name in NCCL's logs. It does not keep groups from sharing.
  std::string name = {};
  // When multicast slots are short, higher priorities get NVLS first; a negative one never does.
  // It does not keep groups from sharing: their communicator takes the highest.
  int nvls_priority = 0;

  // Further fields of ncclConfig_t, with NCCL's values. A group that sets one which the loaded NCCL
  // lacks is refused; docs/layouts.md has the versions.
  std::optional<int> cta_policy = {};  // NCCL_CTA_POLICY_*: 0 default, 1 efficiency, 2 zero.
  std::optional<int> traffic_class = {};
  std::optional<int> nvls_ctas = {};
  std::optional<int> n_channels_per_net_peer = {};
  std::optional<int> nvlink_centric_sched = {};
  std::optional<int> graph_usage_mode = {};
  std::optional<int> num_rma_ctx = {};
  std::optional<int> max_p2p_peers = {};
  std::optional<int> graph_stream_ordering = {};

  friend bool operator==(const GroupOptions&, const GroupOptions&) = default;
};

struct MeshAxis {
  std::string name;
  int size = -1;  // One axis of a mesh may have -1, which stands for what the others leave.

  friend bool operator==(const MeshAxis&, const MeshAxis&) = default;
};

// A parallel layout: sizes in Megatron-LM's terms, or else a mesh. See docs/layouts.md.
struct LayoutConfig {
  // Picks members from one pipeline's ranks.
  using StageRule = std::function<std::vector<int>(const std::vector<int>& pipeline)>;

  std::optional<int> world = {};  // A registry fills it in.
  int tp = 1;
  int pp = 1;
  int cp = 1;
  int ep = 1;
  std::optional<int> etp = {};  // Unset means tp.
  std::string order = "tp-cp-ep-dp-pp";
  std::optional<int> vpp = {};
  int optimizer_instances = 1;
  std::vector<int> hierarchical_cp = {};
  bool hybrid_cp = false;
  int gtp = 1;
  int egtp = 1;
  std::optional<int> local_world = {};
  int rank_offset = 0;

  StageRule embedding_ranks = {};           // Unset means the first and the last stage.
  StageRule position_embedding_ranks = {};  // Unset means the first stage.
  // Also makes a host-memory group beside each data-parallel one, or beside each group of a mesh,
  // named like "dp-cpu".
  bool cpu_twins = false;
  // By kind ("dp-cp") or by Megatron's option key ("dp_cp").
  std::map<std::string, GroupOptions> group_options = {};

  // Named axes, from the slowest to the fastest, in place of Megatron's sizes and order. Each axis
  // is a kind of group. See docs/meshes.md.
  std::vector<MeshAxis> mesh = {};
  // A mesh's further kinds, each along several axes, such as "replica+shard".
  std::vector<std::string> groups = {};
  // Moves kinds to other lanes. A mesh's kinds are otherwise each in a lane of their own name.
  std::map<std::string, std::string> lanes = {};
};

}  // namespace cohort
