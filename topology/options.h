#pragma once

#include <climits>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "topology/config.h"

namespace cohort::internal {

// A field of GroupOptions that is a number in ncclConfig_t, with the values that NCCL takes.
struct NumericOption {
  std::string_view name;
  std::optional<int> GroupOptions::* field;
  int least;
  int most = INT_MAX;
};

inline constexpr NumericOption kNumericOptions[] = {
    {"min_ctas", &GroupOptions::min_ctas, 1},
    {"max_ctas", &GroupOptions::max_ctas, 1},
    {"cga_cluster_size", &GroupOptions::cga_cluster_size, 0},
    {"cta_policy", &GroupOptions::cta_policy, 0, 2},
    {"traffic_class", &GroupOptions::traffic_class, 0},
    {"nvls_ctas", &GroupOptions::nvls_ctas, 1},
    {"n_channels_per_net_peer", &GroupOptions::n_channels_per_net_peer, 1, 64},
    {"nvlink_centric_sched", &GroupOptions::nvlink_centric_sched, 0, 1},
    {"graph_usage_mode", &GroupOptions::graph_usage_mode, 0, 2},
    {"num_rma_ctx", &GroupOptions::num_rma_ctx, 0},
    {"max_p2p_peers", &GroupOptions::max_p2p_peers, 1},
    {"graph_stream_ordering", &GroupOptions::graph_stream_ordering, 0, 1}};

// Refuses values that NCCL would, and spells net_name as NCCL does.
absl::StatusOr<GroupOptions> CheckedOptions(GroupOptions options);

// The options that keep groups from sharing, as text that is equal when they are.
std::string SharingKey(const GroupOptions& options);

// `base`, with every field that `top` sets taken from `top`.
GroupOptions Overlay(GroupOptions base, const GroupOptions& top);

// "lanes", "all" or "none".
std::string_view SharingName(Sharing sharing);
std::optional<Sharing> ParseSharing(std::string_view name);

}  // namespace cohort::internal
