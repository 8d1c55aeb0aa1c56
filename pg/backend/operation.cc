#include "pg/backend/operation.h"

#include <algorithm>
#include <numeric>

#include "base/hot_path.h"
#include "pg/coordination/errors.h"

namespace cohort {

std::string_view BackendName(Backend backend) {
  return backend == Backend::kNccl ? "nccl" : backend == Backend::kHost ? "host" : "auto";
}

size_t SizeOf(DataType type) {
  static constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1};
  return static_cast<size_t>(type) < std::size(kSizes) ? kSizes[type] : 0;
}

namespace internal {
namespace {

// Far above any real buffer, and low enough that no product with a size or a group overflows.
constexpr size_t kMostElements = size_t{1} << 40;

size_t Sum(absl::Span<const size_t> counts) {
  return std::accumulate(counts.begin(), counts.end(), size_t{0});
}

template <typename... Words>
COHORT_COLD absl::Status Refusal(Words... words) {
  return absl::InvalidArgumentError(absl::StrCat(words...));
}

absl::Status CheckData(DataType type, size_t count) {
  if (SizeOf(type) == 0) return Refusal(type, " is no DataType; pass one of its names");
  if (count <= kMostElements) return absl::OkStatus();
  return Refusal("a count of ", count, " is above the limit of 2^40; was it negative?");
}

absl::Status CheckPlace(const char* role, int place, int size) {
  if (place >= 0 && place < size) return absl::OkStatus();
  return Refusal(role, " ", place, " is not in the group; give a rank within it, 0 to ", size - 1);
}

absl::Status CheckBuffer(const void* buffer, size_t count) {
  if (buffer != nullptr || count == 0) return absl::OkStatus();
  return Refusal("a buffer is null; it must hold ", count, " elements");
}

absl::Status CheckTransfers(absl::Span<const Transfer> transfers, int rank, int size) {
  int64_t unmatched = 0;
  for (const Transfer& transfer : transfers) {
    COHORT_RETURN_IF_ERROR(CheckData(transfer.type, transfer.count));
    COHORT_RETURN_IF_ERROR(CheckPlace("peer", transfer.peer, size));
    COHORT_RETURN_IF_ERROR(CheckBuffer(transfer.buffer, transfer.count));
    if (transfer.peer == rank) unmatched += transfer.direction == Transfer::kSend ? 1 : -1;
  }
  if (unmatched == 0) return absl::OkStatus();
  return Refusal(
      "a transfer to this rank itself would wait for ever; put its other half in the same Batch");
}

}  // namespace

size_t Operation::InCount(int rank, int size) const {
  if (kind == kBroadcast && rank != root) return 0;
  if (uneven) return Sum(in_counts);
  return kind == kReduceScatter || kind == kAllToAll ? count * size : count;
}

size_t Operation::OutCount(int rank, int size) const {
  if (kind == kReduce && rank != root) return 0;
  if (uneven) return Sum(out_counts);
  return kind == kAllGather || kind == kAllToAll ? count * size : count;
}

COHORT_HOT absl::Status Operation::Check(int rank, int size) const {
  if (kind == kBatch) [[unlikely]]
    return CheckTransfers(transfers, rank, size);
  COHORT_RETURN_IF_ERROR(CheckData(type, count));
  COHORT_RETURN_IF_ERROR(CheckPlace("root", root, size));
  if (static_cast<unsigned>(op) > kAverage) {
    return Refusal(op, " is no ReduceOp; pass one of its names");
  }
  if (uneven) [[unlikely]] {
    if (std::ssize(in_counts) != size || std::ssize(out_counts) != size) {
      return Refusal("there are ", in_counts.size(), " and ", out_counts.size(), " counts; give ",
                     size, " of each, one for each member");
    }
    COHORT_RETURN_IF_ERROR(
        CheckData(type, std::max(std::ranges::max(in_counts), std::ranges::max(out_counts))));
    if (in_counts[rank] != out_counts[rank]) {
      return Refusal("this rank sends itself ", in_counts[rank], " elements but expects ",
                     out_counts[rank], "; make the two equal");
    }
  }
  COHORT_RETURN_IF_ERROR(CheckBuffer(in, InCount(rank, size)));
  return CheckBuffer(out, OutCount(rank, size));
}

std::string_view NameOf(Operation::Kind kind) {
  static constexpr std::string_view kNames[] = {"all-reduce",      "all-gather", "reduce-scatter",
                                                "broadcast",       "reduce",     "all-to-all",
                                                "send or receive", "barrier"};
  return kNames[kind];
}

}  // namespace internal
}  // namespace cohort
