#include "pg/mpi/host_communicator.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "pg/core/errors.h"
#include "pg/mpi/elements.h"
#include "pg/mpi/quarantine.h"

namespace cohort::internal {
namespace {

constexpr int kTransferTag = 7;
constexpr int kLargestPortableTag = 32767;

// All the memory that MPI sees in one operation. MPI cannot cancel a collective, so after a timeout
// it may write here at any later time, which the caller's own buffers could not allow.
struct Flight {
  std::unique_ptr<std::byte[]> in;
  std::unique_ptr<std::byte[]> out;
  std::vector<int> counts[2];
  std::vector<int> offsets[2];
  std::vector<MPI_Request> requests;
};

bool Reduces(const Operation& operation) {
  return operation.kind == Operation::kAllReduce || operation.kind == Operation::kReduce ||
         operation.kind == Operation::kReduceScatter;
}

size_t BytesOf(const Transfer& transfer) { return transfer.count * SizeOf(transfer.type); }

void CopyBytes(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

absl::Status CheckCount(size_t count) {
  if (count <= INT_MAX) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the host backend takes at most 2^31 - 1 elements in a call, not ", count, "; split it"));
}

absl::Status Allocate(std::unique_ptr<std::byte[]>& buffer, size_t bytes) {
  buffer.reset(new (std::nothrow) std::byte[bytes + 1]);
  if (buffer != nullptr) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("no host memory for a copy of ", bytes, " bytes; split the call"));
}

class HostCommunicator : public Communicator {
 public:
  HostCommunicator(CommunicatorSpec spec, std::shared_ptr<const MPI_Comm> parent)
      : Communicator(std::move(spec)), parent_(std::move(parent)) {}

  absl::Status Release(bool forced) override {
    // A creation that is still to come needs the parent, and leaves something to release.
    creation_ended_.WaitPast(0);
    const std::lock_guard lock(call_mutex_);
    absl::Status status;
    // MPI_Finalize has freed it, if that came first.
    if (comm_ != MPI_COMM_NULL && !spec().borrowed && MpiRunning().ok()) {
      if (!forced) {
        status = COHORT_MPI(MPI_Comm_free, &comm_);
      } else if (!request_stranded_) {
        FreeWhenAllHaveLeft(comm_);
      }
    }
    comm_ = MPI_COMM_NULL;
    parent_.reset();
    return status;
  }

  absl::Status Abort(const Signal& /*may_free*/) override { return Release(true); }

  std::optional<std::pair<std::string, std::string>> Residue() const override {
    if (!request_stranded_) return std::nullopt;
    return {{"mpi-request",
             "MPI cannot cancel an operation that was given up on, so it stays, with its buffers "
             "and its communicator, until the process ends"}};
  }

 private:
  absl::Status DoCreate(const std::vector<std::string>& /*ids*/) override {
    const absl::Cleanup ended = [this] { creation_ended_.Notify(); };
    COHORT_RETURN_IF_ERROR(MpiRunning());
    if (spec().borrowed) return Borrow(MPI_Comm_f2c(static_cast<MPI_Fint>(*spec().borrowed)));
    const std::vector<int> ranks = spec().members.ToVector();
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_group, *parent_, &all));
    absl::Status status =
        COHORT_MPI(MPI_Group_incl, all, static_cast<int>(ranks.size()), ranks.data(), &some);
    if (status.ok()) {
      // Tag 0 is the bootstrap's own.
      const int tag = 1 + static_cast<int>(spec().id % kLargestPortableTag);
      status = COHORT_MPI(MPI_Comm_create_group, *parent_, some, tag, &comm_);
      MPI_Group_free(&some);
    }
    MPI_Group_free(&all);
    COHORT_RETURN_IF_ERROR(status);
    return COHORT_MPI(MPI_Comm_set_errhandler, comm_, MPI_ERRORS_RETURN);
  }

  absl::Status Borrow(MPI_Comm comm) {
    int rank = -1;
    int size = 0;
    if (comm != MPI_COMM_NULL && comm != MPI_Comm()) {
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_rank, comm, &rank));
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_size, comm, &size));
    }
    if (rank != spec().rank || size != spec().members.size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the communicator has this process as rank ", rank, " of ", size,
                       ", not rank ", spec().rank, " of ", spec().members.size(),
                       "; list its members as ascending registry ranks"));
    }
    comm_ = comm;
    return absl::OkStatus();
  }

  absl::Status Ready() const override { return comm_ == MPI_COMM_NULL ? Gone() : MpiRunning(); }
  intptr_t native() const override { return MPI_Comm_c2f(comm_); }

  absl::Status DoRun(const Operation& operation) override {
    const auto flight = std::make_shared<Flight>();
    const bool batch = operation.kind == Operation::kBatch;
    COHORT_RETURN_IF_ERROR(batch ? LoadTransfers(operation, *flight) : Load(operation, *flight));
    history()->Add(operation, absl::ToUnixNanos(*call_began()));
    absl::Status status = batch ? StartTransfers(operation, *flight) : Start(operation, *flight);
    if (status.ok()) status = Await(*flight);
    if (!status.ok()) {
      request_stranded_ = true;
      KeepForMpi(flight);
      Fail(status);
      return status;
    }
    batch ? UnloadTransfers(operation, *flight) : Unload(operation, *flight);
    return absl::OkStatus();
  }

  absl::Status Await(Flight& flight) const {
    for (Backoff backoff; !failed(); backoff.Pause()) {
      int done = 0;
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Testall, static_cast<int>(flight.requests.size()),
                                        flight.requests.data(), &done, MPI_STATUSES_IGNORE));
      if (done != 0) return absl::OkStatus();
      COHORT_RETURN_IF_ERROR(CheckInTime());
    }
    return failure();
  }

  absl::Status Load(const Operation& o, Flight& flight) const {
    const size_t in = o.InCount(spec().rank, spec().members.size());
    const size_t out = o.OutCount(spec().rank, spec().members.size());
    const size_t element = SizeOf(Reduces(o) ? ReducedAs(o.type) : o.type);
    COHORT_RETURN_IF_ERROR(CheckCount(std::max(in, out)));
    COHORT_RETURN_IF_ERROR(Allocate(flight.in, in * element));
    COHORT_RETURN_IF_ERROR(Allocate(flight.out, out * element));
    if (Reduces(o)) {
      Widen(o.in, flight.in.get(), in, o.type);
    } else {
      CopyBytes((o.kind == Operation::kBroadcast ? flight.out : flight.in).get(), o.in,
                in * element);
    }
    return absl::OkStatus();
  }

  void Unload(const Operation& o, const Flight& flight) const {
    const int size = spec().members.size();
    const size_t count = o.OutCount(spec().rank, size);
    if (Reduces(o)) {
      Narrow(flight.out.get(), o.out, count, o.type, o.op == kAverage ? size : 1);
    } else {
      CopyBytes(o.out, flight.out.get(), count * SizeOf(o.type));
    }
  }

  absl::Status Start(const Operation& o, Flight& flight) const {
    const void* in = flight.in.get();
    void* out = flight.out.get();
    const int count = static_cast<int>(o.count);
    MPI_Datatype type = MpiTypeOf(Reduces(o) ? ReducedAs(o.type) : o.type);
    MPI_Op op = MpiOpOf(o.op);
    MPI_Request* request = &flight.requests.emplace_back(MPI_REQUEST_NULL);
    switch (o.kind) {
      case Operation::kAllReduce:
        return COHORT_MPI(MPI_Iallreduce, in, out, count, type, op, comm_, request);
      case Operation::kAllGather:
        return COHORT_MPI(MPI_Iallgather, in, count, type, out, count, type, comm_, request);
      case Operation::kReduceScatter:
        return COHORT_MPI(MPI_Ireduce_scatter_block, in, out, count, type, op, comm_, request);
      case Operation::kBroadcast:
        return COHORT_MPI(MPI_Ibcast, out, count, type, o.root, comm_, request);
      case Operation::kReduce:
        return COHORT_MPI(MPI_Ireduce, in, out, count, type, op, o.root, comm_, request);
      case Operation::kAllToAll:
        for (int peer = 0, sent = 0, received = 0; peer < spec().members.size(); ++peer) {
          flight.offsets[0].push_back(sent);
          flight.offsets[1].push_back(received);
          sent += flight.counts[0].emplace_back(o.CountTo(peer));
          received += flight.counts[1].emplace_back(o.CountFrom(peer));
        }
        return COHORT_MPI(MPI_Ialltoallv, in, flight.counts[0].data(), flight.offsets[0].data(),
                          type, out, flight.counts[1].data(), flight.offsets[1].data(), type, comm_,
                          request);
      default:
        return COHORT_MPI(MPI_Ibarrier, comm_, request);
    }
  }

  // All transfers lie in `flight.in`, one after another.
  static absl::Status LoadTransfers(const Operation& o, Flight& flight) {
    size_t bytes = 0;
    for (const Transfer& transfer : o.transfers) {
      COHORT_RETURN_IF_ERROR(CheckCount(transfer.count));
      bytes += BytesOf(transfer);
    }
    return Allocate(flight.in, bytes);
  }

  absl::Status StartTransfers(const Operation& o, Flight& flight) const {
    flight.requests.reserve(o.transfers.size());
    std::byte* place = flight.in.get();
    for (const Transfer& t : o.transfers) {
      MPI_Request* request = &flight.requests.emplace_back(MPI_REQUEST_NULL);
      const int count = static_cast<int>(t.count);
      if (t.direction == Transfer::kSend) CopyBytes(place, t.buffer, BytesOf(t));
      COHORT_RETURN_IF_ERROR(t.direction == Transfer::kSend
                                 ? COHORT_MPI(MPI_Isend, place, count, MpiTypeOf(t.type), t.peer,
                                              kTransferTag, comm_, request)
                                 : COHORT_MPI(MPI_Irecv, place, count, MpiTypeOf(t.type), t.peer,
                                              kTransferTag, comm_, request));
      place += BytesOf(t);
    }
    return absl::OkStatus();
  }

  static void UnloadTransfers(const Operation& o, const Flight& flight) {
    const std::byte* place = flight.in.get();
    for (const Transfer& t : o.transfers) {
      if (t.direction == Transfer::kReceive) CopyBytes(t.buffer, place, BytesOf(t));
      place += BytesOf(t);
    }
  }

  std::shared_ptr<const MPI_Comm> parent_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  Signal creation_ended_;
  std::atomic<bool> request_stranded_ = false;
};

}  // namespace

absl::Status CheckMpi(int result, const char* function) {
  if (result == MPI_SUCCESS) return absl::OkStatus();
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(result, text, &length);
  return absl::InternalError(absl::StrCat(function, " failed with ", text));
}

absl::Status MpiRunning() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (initialized != 0 && finalized == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      finalized != 0 ? "MPI has been finalized; destroy the registry before MPI_Finalize"
                     : "MPI is not initialized; call MPI_Init_thread first");
}

std::shared_ptr<Communicator> NewHostCommunicator(CommunicatorSpec spec,
                                                  std::shared_ptr<const MPI_Comm> parent) {
  return std::make_shared<HostCommunicator>(std::move(spec), std::move(parent));
}

}  // namespace cohort::internal
