#pragma once

#include <cstddef>
#include <cstdint>
#include <source_location>
#include <string>
#include <string_view>
#include <utility>

// NVIDIA's handle types, declared here so that Cohort's headers need no CUDA toolkit.
struct CUstream_st;
struct CUgraph_st;
struct CUgraphExec_st;
struct ncclComm;

namespace cohort {

// A cudaStream_t or CUstream. Null is the legacy default stream. The host backend ignores it.
using Stream = CUstream_st*;

enum class Backend {
  kAuto,  // kNccl where every rank has a GPU and NCCL, else kHost.
  kNccl,  // Buffers are GPU memory, and collectives are queued on a stream.
  kHost,  // Buffers are host memory, and collectives return when done. Needs the MPI bootstrap.
};

// "auto", "nccl" or "host".
std::string_view BackendName(Backend backend);

enum DataType {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,  // NCCL reduces these two from Hopper on. Results saturate.
  kFloat8E5M2,
};

// The bytes of one element, or 0 for a value outside the enumeration.
size_t SizeOf(DataType type);

enum ReduceOp { kSum, kProduct, kMin, kMax, kAverage };

// In place of a ReduceOp: a sum in which NCCL multiplies each member's input by that member's own
// factor as it reads it. The host backend has none.
struct Factor {
  const void* value;       // One element of the collective's type.
  bool on_device = false;  // Then it is read when the collective runs, and else during the call.
};

// One message of Group::Batch.
struct Transfer {
  enum Direction { kSend, kReceive };

  Direction direction;
  void* buffer;
  size_t count;
  DataType type;
  int peer;  // A rank within the group.
};

// A backend's own communicator: an ncclComm_t, or an MPI_Comm as pg/mpi.h converts it.
struct NativeCommunicator {
  Backend backend;
  intptr_t handle;
};

// Where in the caller's source a resource was asked for, which reports repeat.
struct Site {
  // NOLINTNEXTLINE(google-explicit-constructor): lets it be a defaulted last argument.
  Site(std::source_location location)
      : text(std::string(location.file_name()) + ":" + std::to_string(location.line())) {}
  explicit Site(std::string where) : text(std::move(where)) {}

  std::string text;
};

}  // namespace cohort
