#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pg/types.h"

namespace cohort::internal {

// One call on a group, in the form that every backend takes. See Group for the meanings.
struct Operation {
  enum Kind {
    kAllReduce,
    kAllGather,
    kReduceScatter,
    kBroadcast,
    kReduce,
    kAllToAll,
    kBatch,
    kBarrier,
  };

  // Of an all-to-all: the elements that go to, and come from, one member.
  size_t CountTo(int place) const { return uneven ? in_counts[place] : count; }
  size_t CountFrom(int place) const { return uneven ? out_counts[place] : count; }

  // The elements that a member reads from `in` and writes to `out`. Only after Check.
  size_t InCount(int rank, int size) const;
  size_t OutCount(int rank, int size) const;

  // Refuses arguments that no backend could take.
  absl::Status Check(int rank, int size) const;

  Kind kind;
  const void* in = nullptr;
  void* out = nullptr;
  size_t count = 0;
  DataType type = kUint8;
  ReduceOp op = kSum;
  int root = 0;
  bool uneven = false;
  absl::Span<const size_t> in_counts = {};
  absl::Span<const size_t> out_counts = {};
  absl::Span<const Transfer> transfers = {};
  Stream stream = nullptr;
  const Factor* factor = nullptr;  // Of a sum, on the NCCL backend.
};

std::string_view NameOf(Operation::Kind kind);

}  // namespace cohort::internal
