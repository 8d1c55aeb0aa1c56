#include "pg/backend/host/flight.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <new>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "pg/backend/host/elements.h"
#include "pg/backend/host/host_communicator.h"

namespace cohort::internal {
namespace {

constexpr int kTransferTag = 7;

using Bytes = std::unique_ptr<std::byte[]>;

void CopyBytes(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

absl::StatusOr<Bytes> Allocate(size_t count, size_t element) {
  if (count > INT_MAX) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the host backend takes at most 2^31 - 1 elements in a call, not ", count, "; split it"));
  }
  if (Bytes buffer{new (std::nothrow) std::byte[count * element + 1]}) return buffer;
  return absl::ResourceExhaustedError(
      absl::StrCat("no host memory for a copy of ", count * element, " bytes; split the call"));
}

// SplitMix64. Sums of its results do not cancel as sums of the values would.
uint64_t Mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

class CollectiveFlight : public Flight {
 public:
  CollectiveFlight(const Operation& o, MPI_Comm comm, int rank, int size)
      : call_{.kind = o.kind, .count = o.count, .type = o.type, .op = o.op, .root = o.root},
        comm_(comm),
        rank_(rank),
        size_(size) {}

  absl::Status CopyIn(const Operation& o) {
    const size_t count = o.InCount(rank_, size_);
    COHORT_ASSIGN_OR_RETURN(in_, Allocate(count, SizeOf(carried_type())));
    COHORT_ASSIGN_OR_RETURN(out_, Allocate(o.OutCount(rank_, size_), SizeOf(carried_type())));
    if (reduces()) {
      Widen(o.in, in_.get(), count, o.type);
    } else {
      CopyBytes((o.kind == Operation::kBroadcast ? out_ : in_).get(), o.in, count * SizeOf(o.type));
    }
    const bool pairwise = o.kind == Operation::kAllToAll;
    signature_ = {Mix(o.kind), Mix(pairwise ? 0 : o.count), Mix(o.type), Mix(o.op), Mix(o.root), 0};
    for (int peer = 0, sent = 0, received = 0; pairwise && peer < size_; ++peer) {
      offsets_[0].push_back(sent);
      offsets_[1].push_back(received);
      sent += counts_[0].emplace_back(o.CountTo(peer));
      received += counts_[1].emplace_back(o.CountFrom(peer));
      signature_.back() += Mix(Mix(Mix(rank_) + peer) + o.CountTo(peer)) -
                           Mix(Mix(Mix(peer) + rank_) + o.CountFrom(peer));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Advance() override {
    if (!std::exchange(comparing_, true)) {
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Iallreduce, signature_.data(), sums_.data(), kFields,
                                        MPI_UINT64_T, MPI_SUM, comm_, NewRequest()));
    }
    COHORT_ASSIGN_OR_RETURN(const bool idle, Idle());
    if (!idle || std::exchange(moving_, true) || !Compare().ok()) return idle;
    COHORT_RETURN_IF_ERROR(MoveData());
    return Idle();
  }

  bool WindUp() override { return Advance().value_or(false); }

  absl::Status Unload(const Operation& o) const override {
    COHORT_RETURN_IF_ERROR(Compare());
    const size_t count = o.OutCount(rank_, size_);
    if (reduces()) {
      Narrow(out_.get(), o.out, count, o.type, o.op == kAverage ? size_ : 1);
    } else {
      CopyBytes(o.out, out_.get(), count * SizeOf(o.type));
    }
    return absl::OkStatus();
  }

 private:
  // Each field of a signature is a hash that all members share, but for the last. In that one, what
  // a member sends to another cancels what the other expects.
  static constexpr int kFields = 6;

  bool reduces() const {
    return call_.kind == Operation::kAllReduce || call_.kind == Operation::kReduce ||
           call_.kind == Operation::kReduceScatter;
  }
  DataType carried_type() const { return reduces() ? ReducedAs(call_.type) : call_.type; }

  absl::Status Compare() const {
    static constexpr const char* kNames[kFields] = {
        "collectives", "counts", "data types", "reductions", "roots", "counts to send and receive"};
    for (int field = 0; field < kFields; ++field) {
      if (sums_[field] == (field == kFields - 1 ? 0 : signature_[field] * size_)) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("the members' ", kNames[field], " differ",
                       field == 1 ? absl::StrCat(" (this rank's is ", call_.count, ")") : "",
                       ", so nothing was moved; make the same call on every member"));
    }
    return absl::OkStatus();
  }

  absl::Status MoveData() {
    const void* in = in_.get();
    void* out = out_.get();
    const int count = static_cast<int>(call_.count);
    MPI_Datatype type = MpiTypeOf(carried_type());
    MPI_Op op = MpiOpOf(call_.op);
    MPI_Request* request = NewRequest();
    switch (call_.kind) {
      case Operation::kAllReduce:
        return COHORT_MPI(MPI_Iallreduce, in, out, count, type, op, comm_, request);
      case Operation::kAllGather:
        return COHORT_MPI(MPI_Iallgather, in, count, type, out, count, type, comm_, request);
      case Operation::kReduceScatter:
        return COHORT_MPI(MPI_Ireduce_scatter_block, in, out, count, type, op, comm_, request);
      case Operation::kBroadcast:
        return COHORT_MPI(MPI_Ibcast, out, count, type, call_.root, comm_, request);
      case Operation::kReduce:
        return COHORT_MPI(MPI_Ireduce, in, out, count, type, op, call_.root, comm_, request);
      case Operation::kAllToAll:
        return COHORT_MPI(MPI_Ialltoallv, in, counts_[0].data(), offsets_[0].data(), type, out,
                          counts_[1].data(), offsets_[1].data(), type, comm_, request);
      default:
        return absl::OkStatus();  // The comparison was a barrier.
    }
  }

  const Operation call_;  // Without the caller's memory.
  const MPI_Comm comm_;
  const int rank_;
  const int size_;
  Bytes in_;
  Bytes out_;
  std::vector<int> counts_[2];
  std::vector<int> offsets_[2];
  std::array<uint64_t, kFields> signature_ = {};
  std::array<uint64_t, kFields> sums_ = {};
  bool comparing_ = false;
  bool moving_ = false;
};

class BatchFlight : public Flight {
 public:
  explicit BatchFlight(MPI_Comm comm) : comm_(comm) {}

  absl::Status CopyIn(const Operation& o) {
    for (const Transfer& t : o.transfers) {
      Part& part = parts_.emplace_back(Part{.transfer = t, .bytes = t.count * SizeOf(t.type)});
      COHORT_ASSIGN_OR_RETURN(part.copy, Allocate(t.count, SizeOf(t.type)));
      if (t.direction == Transfer::kSend) CopyBytes(part.copy.get(), t.buffer, part.bytes);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Advance() override {
    std::set<int> awaited;  // A peer's messages meet its receives in order.
    for (Part& part : parts_) {
      const Transfer& t = part.transfer;
      if (part.posted) continue;
      if (t.direction == Transfer::kSend) {
        part.posted = true;
        COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Isend, part.copy.get(), static_cast<int>(t.count),
                                          MpiTypeOf(t.type), t.peer, kTransferTag, comm_,
                                          NewRequest()));
      } else if (!awaited.contains(t.peer)) {
        COHORT_RETURN_IF_ERROR(ReceiveIfSent(part));
        if (!part.posted) awaited.insert(t.peer);
      }
    }
    COHORT_ASSIGN_OR_RETURN(const bool idle, Idle());
    return idle && awaited.empty();
  }

  bool WindUp() override { return Idle().value_or(false); }

  absl::Status Unload(const Operation& /*operation*/) const override {
    absl::Status status;
    for (const auto& [t, bytes, copy, posted] : parts_) {
      if (bytes != t.count * SizeOf(t.type)) {
        status.Update(absl::InvalidArgumentError(absl::StrCat(
            "peer ", t.peer, " sent ", bytes, " bytes to a receive of ", t.count * SizeOf(t.type),
            ", which was left unwritten; make the two equal")));
      } else if (t.direction == Transfer::kReceive) {
        CopyBytes(t.buffer, copy.get(), bytes);
      }
    }
    return status;
  }

 private:
  struct Part {
    Transfer transfer;
    size_t bytes;  // Of the message itself.
    Bytes copy = nullptr;
    bool posted = false;
  };

  absl::Status ReceiveIfSent(Part& part) {
    Transfer t = part.transfer;
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    COHORT_RETURN_IF_ERROR(
        COHORT_MPI(MPI_Improbe, t.peer, kTransferTag, comm_, &found, &message, &status));
    if (found == 0) return absl::OkStatus();
    MPI_Count bytes = 0;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Get_elements_x, &status, MPI_BYTE, &bytes));
    if (std::cmp_not_equal(std::exchange(part.bytes, bytes), bytes)) {
      // It is taken all the same, so that its sender gets on and later messages stay in step.
      t.type = kUint64;
      t.count = (part.bytes + 7) / 8;
      COHORT_ASSIGN_OR_RETURN(part.copy, Allocate(t.count, 8));
    }
    part.posted = true;
    return COHORT_MPI(MPI_Imrecv, part.copy.get(), static_cast<int>(t.count), MpiTypeOf(t.type),
                      &message, NewRequest());
  }

  const MPI_Comm comm_;
  std::vector<Part> parts_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Flight>> Flight::Load(const Operation& operation, MPI_Comm comm,
                                                     int rank, int size) {
  const auto load = [&](auto flight) -> absl::StatusOr<std::shared_ptr<Flight>> {
    COHORT_RETURN_IF_ERROR(flight->CopyIn(operation));
    return flight;
  };
  if (operation.kind == Operation::kBatch) return load(std::make_shared<BatchFlight>(comm));
  return load(std::make_shared<CollectiveFlight>(operation, comm, rank, size));
}

absl::StatusOr<bool> Flight::Idle() {
  int done = 0;
  COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Testall, static_cast<int>(requests_.size()),
                                    requests_.data(), &done, MPI_STATUSES_IGNORE));
  return done != 0;
}

}  // namespace cohort::internal
