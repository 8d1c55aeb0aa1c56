#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

// What Cohort knows of NCCL's environment variables.
namespace cohort::gpu {

// The variables as NCCL sees them. It copies its files into the environment only when the process
// first makes an id or a communicator, so getenv alone would differ between ranks that agree.
class NcclEnvironment {
 public:
  // Reads NCCL_CONF_FILE or else ~/.nccl.conf, then /etc/nccl.conf. A file system can block.
  static NcclEnvironment Read();

  // From the environment as it is now, or else from the first line of the files that sets it.
  std::optional<std::string> Get(const char* name) const;
  // The same as NCCL reads a number. Nothing if it is unset or starts with no number.
  std::optional<int64_t> Number(const char* name) const;
  // The file from which Get takes the variable, if it takes it from one.
  std::optional<std::string> FileOf(const char* name) const;

 private:
  struct Line {
    std::string value;
    std::string file;
  };

  std::map<std::string, Line> in_files_;
};

// Turns NVLS off for the communicators that are made while it lives, on NCCL 2.29.7 to 2.31.
class ScopedNvlsOff {
 public:
  ScopedNvlsOff();
  ~ScopedNvlsOff();
  ScopedNvlsOff(const ScopedNvlsOff&) = delete;
  ScopedNvlsOff& operator=(const ScopedNvlsOff&) = delete;

 private:
  std::optional<std::string> before_;
};

// NCCL compares none of these, and ranks that differ in one may hang or corrupt data.
inline constexpr const char* kSharedSettings[] = {
    "NCCL_ALGO",           "NCCL_PROTO",
    "NCCL_BUFFSIZE",       "NCCL_NVLS_CHUNKSIZE",
    "NCCL_NVLS_NCHANNELS", "NCCL_MIN_CTAS",
    "NCCL_MAX_CTAS",       "NCCL_RUNTIME_CONNECT",
    "NCCL_CUMEM_ENABLE",   "NCCL_WIN_ENABLE",
    "NCCL_WIN_STRIDE",     "NCCL_LOCAL_REGISTER",
    "NCCL_GRAPH_REGISTER", "NCCL_MNNVL_ENABLE",
    "NCCL_OOB_NET_ENABLE", "NCCL_COMM_SPLIT_SHARE_RESOURCES",
    "NCCL_COMM_BLOCKING",  "NCCL_COMM_SHRINK_SHARE_RESOURCES"};

// A variable that NCCL obeys whatever a communicator's config says.
struct OverridingSetting {
  const char* name;
  const char* option;  // The option of Cohort's that then has no effect.
};

inline constexpr OverridingSetting kOverridingSettings[] = {
    {"NCCL_COMM_BLOCKING", "Options::nonblocking"},
    {"NCCL_MIN_CTAS", "GroupOptions::min_ctas"},
    {"NCCL_MAX_CTAS", "GroupOptions::max_ctas"},
    {"NCCL_CGA_CLUSTER_SIZE", "GroupOptions::cga_cluster_size"},
    {"NCCL_CTA_POLICY", "GroupOptions::cta_policy"},
    {"NCCL_NVLS_NCHANNELS", "GroupOptions::nvls_ctas"},
    {"NCCL_NCHANNELS_PER_NET_PEER", "GroupOptions::n_channels_per_net_peer"},
    {"NCCL_NVLINK_UTIL_CENTRIC_SCHED_ENABLE", "GroupOptions::nvlink_centric_sched"},
    {"NCCL_GRAPH_MIXING_SUPPORT", "GroupOptions::graph_usage_mode"},
    {"NCCL_NUM_RMA_CTX", "GroupOptions::num_rma_ctx"},
    {"NCCL_P2P_MAX_PEERS", "GroupOptions::max_p2p_peers"},
    {"NCCL_GRAPH_STREAM_ORDERING", "GroupOptions::graph_stream_ordering"},
    {"NCCL_NET", "GroupOptions::net_name"},
    {"NCCL_COLLNET_ENABLE", "GroupOptions::sharp"}};

}  // namespace cohort::gpu
