#pragma once

#include <nccl.h>

#include <climits>
#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"
#include "gpu/nccl_version.h"

// Every NCCL function that Cohort, its tools and its tests call, and that nccl.h has had
// since 2.27.
// clang-format off
#define COHORT_NCCL_FUNCTIONS(X)                                                                   \
  X(ncclGetVersion) X(ncclGetUniqueId) X(ncclCommInitRankConfig) X(ncclCommInitRankScalable)       \
  X(ncclCommSplit) X(ncclCommShrink) X(ncclCommFinalize) X(ncclCommDestroy) X(ncclCommAbort)       \
  X(ncclCommGetAsyncError) X(ncclCommCount) X(ncclCommUserRank) X(ncclCommCuDevice)                \
  X(ncclCommRegister) X(ncclCommDeregister) X(ncclCommWindowRegister) X(ncclCommWindowDeregister)  \
  X(ncclMemAlloc) X(ncclMemFree) X(ncclGroupStart) X(ncclGroupEnd) X(ncclGroupSimulateEnd)         \
  X(ncclAllReduce) X(ncclAllGather) X(ncclReduceScatter) X(ncclBroadcast) X(ncclReduce)            \
  X(ncclRedOpCreatePreMulSum) X(ncclRedOpDestroy) X(ncclSend) X(ncclRecv)
// clang-format on

// Calls an NCCL function and gives its result as a status that names it. ncclInProgress is OK.
#define COHORT_NCCL(nccl, function, ...) (nccl).Check((nccl).function(__VA_ARGS__), #function)

namespace cohort::gpu {

// The layout of NCCL 2.32's ncclConfig_t, whichever header Cohort was built with. Older libraries
// cut it to their own size, so a field they lack is ignored without a word.
struct NcclConfig {
  static constexpr int kUnset = INT_MIN;
  static constexpr int kNvlsOff = INT_MAX;
  static constexpr int kMostCtas = INT_MAX;  // NCCL cuts it to its own limit, which is its default.

  ncclConfig_t* get() { return reinterpret_cast<ncclConfig_t*>(this); }

  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = nccl::kNvlsHostMode.from;
  int blocking = kUnset;
  int cga_cluster_size = kUnset;
  int min_ctas = kUnset;
  int max_ctas = kUnset;
  const char* net_name = nullptr;
  int split_share = kUnset;
  int traffic_class = kUnset;
  const char* comm_name = nullptr;  // NCCL keeps the pointer, not a copy.
  int collnet_enable = kUnset;
  int cta_policy = kUnset;
  int shrink_share = kUnset;
  int nvls_ctas = kUnset;
  int n_channels_per_net_peer = kUnset;
  int nvlink_centric_sched = kUnset;
  int graph_usage_mode = kUnset;
  int num_rma_ctx = kUnset;
  int max_p2p_peers = kUnset;
  int graph_stream_ordering = kUnset;
  int unused[4] = {kUnset, kUnset, kUnset, kUnset};
  int nvls_host_mode = kUnset;
};

// NCCL, loaded at run time. Immutable, so safe on any thread. A function that the loaded version
// lacks returns ncclInvalidUsage.
struct Nccl {
  static constexpr int kSuspendMemory = 1;  // NCCL_SUSPEND_MEM
  enum MemoryStat { kSuspendableBytes, kIsSuspended, kPersistentBytes, kTotalBytes };

  // Loads libnccl.so.2 once, taking the copy that a framework has already loaded.
  static absl::StatusOr<const Nccl*> Load();

  absl::Status Check(ncclResult_t result, const char* function) const {
    if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
    return Error(result, function);
  }
  [[gnu::cold]] absl::Status Error(ncclResult_t result, const char* function) const;

  std::string path;
  int version = 0;  // 22809 for 2.28.9.

#define COHORT_MEMBER(name) decltype(&::name) name = nullptr;
  COHORT_NCCL_FUNCTIONS(COHORT_MEMBER)
#undef COHORT_MEMBER
  const char* (*ncclGetErrorString)(ncclResult_t) = nullptr;
  const char* (*ncclGetLastError)(ncclComm_t) = nullptr;
  ncclResult_t (*ncclCommSuspend)(ncclComm_t, int flags) = nullptr;
  ncclResult_t (*ncclCommResume)(ncclComm_t) = nullptr;
  ncclResult_t (*ncclCommMemStats)(ncclComm_t, MemoryStat, uint64_t* value) = nullptr;
};

// NCCL's own code behind a status from COHORT_NCCL.
std::optional<ncclResult_t> NcclCode(const absl::Status& status);

}  // namespace cohort::gpu
