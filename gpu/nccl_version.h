#pragma once

#include <climits>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

// What each NCCL version does and gets wrong. Versions are numbered as ncclGetVersion gives them.
namespace cohort::gpu {

inline constexpr int kNcclOldestSupported = 22703;

// Something that holds from one version of NCCL until another.
struct NcclTrait {
  constexpr bool In(int version) const { return from <= version && version < until; }

  int from = 0;
  int until = INT_MAX;  // The first version without it.
  // Of a fault that Cohort cannot always steer round: what happens, and what the user can do.
  std::string_view fault = {};
  std::string_view remedy = {};
};

// The table. It rests on the source of 2.27.3 to 2.30.7, and on the header and multicast files of
// 2.32. A fault that 2.30.7 has is taken to last until a version is known to lack it.
namespace nccl {

// Features.

// NVLS serves two GPUs of a domain. Before, it needs three.
inline constexpr NcclTrait kNvlsForPairs = {.from = 22807};
// Windows get a multicast object for two GPUs. Afterwards, they need three.
inline constexpr NcclTrait kWindowSlotForPairs = {.from = 22807, .until = 22907};
inline constexpr NcclTrait kSuspend = {.from = 22907};
// NCCL_NO_CACHE lets NCCL_NVLS_ENABLE differ from one communicator to the next.
inline constexpr NcclTrait kNoCache = {.from = 22907};
// The config's nvlsHostMode turns NVLS off for one communicator.
inline constexpr NcclTrait kNvlsHostMode = {.from = 23200};
// Credits, data and registered buffers share one multicast object.
inline constexpr NcclTrait kOneMulticastObject = {.from = 23200};

// Fields of the config, and a value of one, that the oldest supported version lacks.

inline constexpr NcclTrait kZeroCtaPolicy = {.from = 22803};
inline constexpr NcclTrait kChannelsPerNetPeer = {.from = 22803};
inline constexpr NcclTrait kNvlinkCentricSched = {.from = 22803};
inline constexpr NcclTrait kGraphUsageMode = {.from = 22902};
inline constexpr NcclTrait kRmaContexts = {.from = 22902};
inline constexpr NcclTrait kMaxP2pPeers = {.from = 23003};
inline constexpr NcclTrait kGraphStreamOrdering = {.from = 23007};

// Faults that Cohort always steers round.

// The config's minCTAs is refused without a maxCTAs.
inline constexpr NcclTrait kMinCtasNeedsMax = {};
// A split that fails kills the ranks that have given NCCL_SPLIT_NOCOLOR, by a null pointer.
inline constexpr NcclTrait kFailedSplitKillsBystanders = {};
// The last communicator unloads NCCL_NET_PLUGIN, and the next one runs on another network.
inline constexpr NcclTrait kForgetsNetPlugin = {.from = 22803, .until = 23003};

// Faults that can still show.

inline constexpr NcclTrait kHidesFailedBind = {
    .until = 22902,
    .fault =
        "it hides a failed multicast bind. The ranks may then disagree and hang, and a collective "
        "on a raw handle or a nonblocking communicator may die of SIGFPE",
    .remedy = "set NCCL_NVLS_ENABLE=1 to get an error instead"};
// A failed bind of the data buffer also loses the slot of the communicator's credits.
inline constexpr NcclTrait kFailedBindKeepsCredits = {.until = 22902};
inline constexpr NcclTrait kFailedBindKeepsObject = {
    .until = 23100,
    .fault = "it keeps the multicast object of a failed bind until the process ends",
    .remedy = "leave nvls.probe on, and keep nvls.slots within the pool"};
inline constexpr NcclTrait kBindsBufferTwice = {
    .until = 23200,
    .fault =
        "it loses a multicast slot when a buffer's first NVLS all-reduce has its input and output "
        "in one registration, or in one allocation inside a graph capture. Cohort prevents that "
        "for calls through a Group, but not on a raw handle or in a nonblocking communicator's "
        "capture",
    .remedy = "for those, set NCCL_LOCAL_REGISTER=0 and NCCL_GRAPH_REGISTER=0"};
inline constexpr NcclTrait kKeepsObjectOfUnfitCapture = {
    .until = 22807,
    .fault =
        "it keeps unbound multicast objects, until the process ends, for each captured NVLS "
        "collective on memory from cudaMalloc",
    .remedy = "set NCCL_GRAPH_REGISTER=0, or use NCCL 2.28.7 or later"};
inline constexpr NcclTrait kWindowKernelsIgnoreAbort = {
    .until = 22907,
    .fault =
        "its kernels for symmetric windows ignore an abort, so after a lost peer they spin until "
        "the process ends",
    .remedy = "set NCCL_WIN_ENABLE=0, or use NCCL 2.29.7 or later"};
inline constexpr NcclTrait kRegisteredCallsIgnoreAbort = {
    .fault =
        "an NVLS collective on registered or captured buffers waits for its peers on the host and "
        "ignores an abort, so after a lost peer its thread spins until the process ends",
    .remedy = "to outlive a lost rank, set NCCL_LOCAL_REGISTER=0 and NCCL_GRAPH_REGISTER=0"};
inline constexpr NcclTrait kCannotFreeSuspended = {
    .from = 22907,
    .fault =
        "it does not free a suspended communicator that has NVLink peers. Destroy resumes one "
        "first, but Abort cannot",
    .remedy = "suspend with kReleaseCommunicators where an abort may follow"};

// Those of the faults that matter only where GPUs are joined by NVLink, for the doctor.
inline constexpr NcclTrait kFaults[] = {kHidesFailedBind,          kFailedBindKeepsObject,
                                        kBindsBufferTwice,         kKeepsObjectOfUnfitCapture,
                                        kWindowKernelsIgnoreAbort, kRegisteredCallsIgnoreAbort,
                                        kCannotFreeSuspended};

}  // namespace nccl

// "2.28.9" for 22809.
inline std::string NcclVersionText(int version) {
  return absl::StrCat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace cohort::gpu
