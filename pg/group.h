#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "pg/types.h"
#include "topology/members.h"

namespace cohort {

// A cheap, copyable handle on a process group. It owns nothing and may outlive the registry: once
// the group is released, it keeps its name and members and every other call gives a stale error.
//
// Safe on any thread. Calls on groups that share a communicator take turns, and all members must
// make them in one order; NCCL asks for one order over all groups of a GPU as well. Counts are in
// elements; roots and peers are ranks within the group. On the NCCL backend a collective returns
// once it is queued, and can be captured into a CUDA graph.
class Group {
 public:
  // A handle on nothing, which is stale.
  Group() = default;

  bool stale() const;
  const std::string& name() const;
  const Members& members() const;  // As ranks of the registry, in ascending order.
  // The same by their rank within the group, which differs if the caller chose an order.
  std::vector<int> ranks() const;
  int rank() const;  // This rank's, within the group.
  int size() const { return members().size(); }
  // The registry ranks of the members after and before this one, in a ring: of a pipeline group,
  // the next and the previous stage.
  int next() const;
  int previous() const;
  Backend backend() const;
  // Whether NCCL may use NVLS for it in this rank's NVLink domain.
  bool nvls() const;

  // `in` and `out` may be the same buffer.
  absl::Status AllReduce(const void* in, void* out, size_t count, DataType type, ReduceOp op,
                         Stream stream = nullptr) const;
  // `out` takes `count` elements from each member.
  absl::Status AllGather(const void* in, void* out, size_t count, DataType type,
                         Stream stream = nullptr) const;
  // `in` holds `count` elements for each member.
  absl::Status ReduceScatter(const void* in, void* out, size_t count, DataType type, ReduceOp op,
                             Stream stream = nullptr) const;
  absl::Status Broadcast(void* buffer, size_t count, DataType type, int root,
                         Stream stream = nullptr) const;
  // `out` matters on the root alone.
  absl::Status Reduce(const void* in, void* out, size_t count, DataType type, ReduceOp op, int root,
                      Stream stream = nullptr) const;
  // The same three as sums with a factor.
  absl::Status AllReduce(const void* in, void* out, size_t count, DataType type, Factor factor,
                         Stream stream = nullptr) const;
  absl::Status ReduceScatter(const void* in, void* out, size_t count, DataType type, Factor factor,
                             Stream stream = nullptr) const;
  absl::Status Reduce(const void* in, void* out, size_t count, DataType type, Factor factor,
                      int root, Stream stream = nullptr) const;
  // `count` elements to and from each member. The buffers must not overlap.
  absl::Status AllToAll(const void* in, void* out, size_t count, DataType type,
                        Stream stream = nullptr) const;
  // A count for each member; the pieces lie one after another.
  absl::Status AllToAll(const void* in, absl::Span<const size_t> in_counts, void* out,
                        absl::Span<const size_t> out_counts, DataType type,
                        Stream stream = nullptr) const;
  absl::Status Send(const void* buffer, size_t count, DataType type, int peer,
                    Stream stream = nullptr) const;
  absl::Status Receive(void* buffer, size_t count, DataType type, int peer,
                       Stream stream = nullptr) const;
  // Runs the transfers together, so that members which both send and receive cannot deadlock.
  absl::Status Batch(absl::Span<const Transfer> transfers, Stream stream = nullptr) const;
  // Returns once every member has called it and `stream` has run up to here. Cannot be captured.
  absl::Status Barrier(Stream stream = nullptr) const;

  // Waits for the group's queued work and for `stream`, and is OK only if the work ran to its end.
  // Use it before reading results: an abort ends kernels early, so that a plain wait for the stream
  // succeeds over wrong data. It reads this rank's inbox once, to learn of a peer's abort, and is
  // bound by the collective deadline.
  absl::Status Synchronize(Stream stream = nullptr) const;
  // The same for the work alone, without waiting. It cannot see a peer's abort, graphs or calls on
  // a raw handle.
  absl::StatusOr<bool> Finished() const;

  // Decides on the host, for one step, whether all members replay a graph or all run eagerly. Each
  // gives the size at which it can replay, or nothing. All get the largest size, to which they
  // pad, or nothing if any member cannot replay.
  absl::StatusOr<std::optional<int64_t>> AgreeOnReplay(std::optional<int64_t> size) const;

  // Replaces Options::collective_deadline for this rank's later collectives on the group. Work that
  // is still queued on a shared communicator is held to the deadline of the latest call. Local.
  absl::Status SetCollectiveDeadline(absl::Duration deadline) const;

  // The communicator itself, for a framework's own calls; valid until the group is released. Do not
  // destroy or abort it, and stop using it before a teardown: Cohort cannot see those calls.
  absl::StatusOr<ncclComm*> nccl() const;
  absl::StatusOr<NativeCommunicator> native() const;
  // A stream that belongs to the group's communicator, at the priority that its options ask for.
  absl::StatusOr<Stream> stream() const;

  // Equal handles name the same group in the same lifetime.
  friend bool operator==(const Group&, const Group&) = default;

 private:
  class State;
  friend class Registry;
  friend struct Handles;

  explicit Group(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace cohort
