#include "pg/backend/nccl/nccl_options.h"

#include <optional>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "gpu/nccl_version.h"

namespace cohort::internal {
namespace {

struct ConfigField {
  std::string_view name;
  std::optional<int> value;
  int& target;
  gpu::NcclTrait needs = {};
};

}  // namespace

absl::Status ApplyOptions(const GroupOptions& options, int version, gpu::NcclConfig& config) {
  namespace nccl = gpu::nccl;
  constexpr int kZeroCtas = 2;  // NCCL_CTA_POLICY_ZERO
  const ConfigField fields[] = {
      {"min_ctas", options.min_ctas, config.min_ctas},
      {"max_ctas", options.max_ctas, config.max_ctas},
      {"cga_cluster_size", options.cga_cluster_size, config.cga_cluster_size},
      {"cta_policy", options.cta_policy, config.cta_policy,
       options.cta_policy == kZeroCtas ? nccl::kZeroCtaPolicy : gpu::NcclTrait()},
      {"traffic_class", options.traffic_class, config.traffic_class},
      {"nvls_ctas", options.nvls_ctas, config.nvls_ctas},
      {"n_channels_per_net_peer", options.n_channels_per_net_peer, config.n_channels_per_net_peer,
       nccl::kChannelsPerNetPeer},
      {"nvlink_centric_sched", options.nvlink_centric_sched, config.nvlink_centric_sched,
       nccl::kNvlinkCentricSched},
      {"graph_usage_mode", options.graph_usage_mode, config.graph_usage_mode,
       nccl::kGraphUsageMode},
      {"num_rma_ctx", options.num_rma_ctx, config.num_rma_ctx, nccl::kRmaContexts},
      {"max_p2p_peers", options.max_p2p_peers, config.max_p2p_peers, nccl::kMaxP2pPeers},
      {"graph_stream_ordering", options.graph_stream_ordering, config.graph_stream_ordering,
       nccl::kGraphStreamOrdering}};
  for (const auto& [name, value, target, needs] : fields) {
    if (!value) continue;
    if (!needs.In(version)) {
      return absl::FailedPreconditionError(
          absl::StrCat("the option ", name, "=", *value, " needs NCCL ",
                       gpu::NcclVersionText(needs.from), " or later, and this is ",
                       gpu::NcclVersionText(version), "; leave it unset, or upgrade"));
    }
    target = *value;
  }
  if (options.min_ctas && !options.max_ctas && nccl::kMinCtasNeedsMax.In(version)) {
    config.max_ctas = gpu::NcclConfig::kMostCtas;
  }
  if (!options.net_name.empty()) config.net_name = options.net_name.c_str();
  if (options.sharp) config.collnet_enable = 1;
  return absl::OkStatus();
}

}  // namespace cohort::internal
