#include "pg/backend/host/host_communicator.h"

#include <algorithm>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "pg/backend/host/flight.h"
#include "pg/coordination/errors.h"
#include "pg/coordination/mpi/quarantine.h"

namespace cohort::internal {
namespace {

constexpr int kGoodbyeTag = 8;

constinit std::atomic<int> threads_creating = 0;

// MPI_Comm_create_group, also beside one that waits for a lost rank. Open MPI chooses one context
// at a time, and makes every creation with a higher parent or tag wait behind that one. Its turn is
// forgotten when a creation with a lower parent ends, as one from MPI_COMM_SELF does at once.
absl::Status CreateGroup(MPI_Comm parent, MPI_Group group, uint64_t id, MPI_Comm* made) {
  const absl::Cleanup left = [] { --threads_creating; };
  if (threads_creating++ > 0) {
    static constinit Mutex self_in_use;
    const MutexLock lock(self_in_use);
    MPI_Comm alone = MPI_COMM_NULL;
    if (MPI_Comm_split(MPI_COMM_SELF, 0, 0, &alone) == MPI_SUCCESS) MPI_Comm_free(&alone);
  }
  const int* largest_tag = nullptr;
  int found = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found);
  const int tag = 1 + static_cast<int>(id % *largest_tag);  // Tag 0 is the bootstrap's own.
  return COHORT_MPI(MPI_Comm_create_group, parent, group, tag, made);
}

// Frees an aborted communicator once nothing more can arrive on it. After its last send, each
// member tells the others how many collectives it has begun. One that is a collective behind joins
// it, so that what the others gave up on ends too. A lost member leaves them all waiting for good.
class Departure {
 public:
  Departure(MPI_Comm comm, const CommunicatorSpec& spec, int64_t begun,
            std::shared_ptr<Flight> flight)
      : comm_(comm),
        rank_(spec.rank),
        mine_(begun),
        begun_(spec.members.size()),
        goodbyes_(2 * begun_.size(), MPI_REQUEST_NULL),
        flight_(std::move(flight)) {
    for (int peer = 0; peer < spec.members.size(); ++peer) {
      MPI_Irecv(&begun_[peer], 1, MPI_INT64_T, peer, kGoodbyeTag, comm, &goodbyes_[2 * peer]);
      MPI_Isend(&mine_, 1, MPI_INT64_T, peer, kGoodbyeTag, comm, &goodbyes_[2 * peer + 1]);
    }
  }

  bool TryFree() {
    if (flight_ != nullptr && !flight_->WindUp()) return false;
    int done = 0;
    MPI_Testall(static_cast<int>(goodbyes_.size()), goodbyes_.data(), &done, MPI_STATUSES_IGNORE);
    if (done == 0) return false;
    if (begun_[rank_] == std::ranges::max(begun_)) {
      MPI_Comm_free(&comm_);
      return true;
    }
    // Any collective is met by a barrier, since the comparison is all that they have begun.
    flight_ =
        *Flight::Load({.kind = Operation::kBarrier}, comm_, rank_, static_cast<int>(begun_.size()));
    ++begun_[rank_];
    return TryFree();
  }

 private:
  MPI_Comm comm_;
  const int rank_;
  const int64_t mine_;
  std::vector<int64_t> begun_;
  std::vector<MPI_Request> goodbyes_;
  std::shared_ptr<Flight> flight_;
};

class HostCommunicator : public Communicator {
 public:
  HostCommunicator(CommunicatorSpec spec, std::shared_ptr<const MPI_Comm> parent)
      : Communicator(std::move(spec), /*calls_mpi=*/true), parent_(std::move(parent)) {}

  absl::Status Release(bool forced) override {
    // A creation that is still to come needs the parent, and leaves something to release.
    creation_ended_.WaitPast(0);
    const MutexLock lock(call_mutex_);
    MPI_Comm comm = std::exchange(comm_, MPI_COMM_NULL);
    const std::shared_ptr<Flight> flight = std::move(given_up_);
    parent_.reset();
    // MPI_Finalize has freed it, if that came first.
    if (comm == MPI_COMM_NULL || !MpiRunning().ok()) return absl::OkStatus();
    if (spec().borrowed) {
      // Nothing more may be started on the caller's communicator.
      if (flight != nullptr) Hold([flight] { return flight->Idle().value_or(false); });
      return absl::OkStatus();
    }
    if (!forced) return COHORT_MPI(MPI_Comm_free, &comm);
    Hold([departure = std::make_shared<Departure>(comm, spec(), collectives_, flight)] {
      return departure->TryFree();
    });
    return absl::OkStatus();
  }

  absl::Status Abort(const Signal& /*may_free*/) override { return Release(true); }

  void AwaitResidue(Instant until) const override {
    for (Backoff backoff; *held_ && Now() < until; backoff.Pause()) SweepQuarantine();
  }

  std::optional<Leftover> Residue() const override {
    if (!*held_) return std::nullopt;
    if (gave_up_) {
      return Leftover{.kind = "mpi-request",
                      .name = name(),
                      .detail =
                          "MPI cannot cancel an operation that was given up on. It stays, "
                          "with its communicator, until the other members let it end",
                      .present = held_};
    }
    return Leftover{.kind = "mpi-communicator",
                    .name = name(),
                    .detail = "MPI can free it only when all members have released it",
                    .outcome = Report::kReleasing,
                    .present = held_};
  }

 private:
  absl::Status DoCreate(const std::vector<std::string>& /*ids*/) override
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    const absl::Cleanup ended = [this] { creation_ended_.Notify(); };
    COHORT_RETURN_IF_ERROR(MpiRunning());
    if (spec().borrowed) return Borrow(MPI_Comm_f2c(static_cast<MPI_Fint>(*spec().borrowed)));
    const std::vector<int> ranks = spec().Ranks();
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_group, *parent_, &all));
    absl::Status status =
        COHORT_MPI(MPI_Group_incl, all, static_cast<int>(ranks.size()), ranks.data(), &some);
    if (status.ok()) {
      status = CreateGroup(*parent_, some, spec().id, &comm_);
      MPI_Group_free(&some);
    }
    MPI_Group_free(&all);
    COHORT_RETURN_IF_ERROR(status);
    return COHORT_MPI(MPI_Comm_set_errhandler, comm_, MPI_ERRORS_RETURN);
  }

  absl::Status Borrow(MPI_Comm comm) ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    int rank = -1;
    int size = 0;
    if (comm != MPI_COMM_NULL && comm != MPI_Comm()) {
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_rank, comm, &rank));
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_size, comm, &size));
    }
    if (rank != spec().rank || size != spec().members.size()) {
      return absl::InvalidArgumentError(absl::StrCat("the communicator has this process as rank ",
                                                     rank, " of ", size, ", not rank ", spec().rank,
                                                     " of ", spec().members.size(), kBorrowAdvice));
    }
    comm_ = comm;
    return absl::OkStatus();
  }

  absl::Status Ready() const override ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    return comm_ == MPI_COMM_NULL ? Gone() : MpiRunning();
  }
  intptr_t DoExpose() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    return MPI_Comm_c2f(comm_);
  }

  absl::Status DoRun(const Operation& operation) override
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(call_mutex_) {
    COHORT_ASSIGN_OR_RETURN(const std::shared_ptr<Flight> flight,
                            Flight::Load(operation, comm_, spec().rank, spec().members.size()));
    history()->Add(operation, *call_began());
    if (operation.kind != Operation::kBatch) ++collectives_;
    if (const absl::Status status = Await(*flight); !status.ok()) {
      gave_up_ = !flight->Idle().value_or(false);
      given_up_ = flight;
      Fail(status);
      return status;
    }
    absl::Status status = flight->Unload(operation);
    if (status.ok()) return status;
    return Annotate(absl::StrCat(NameOf(operation.kind), " on \"", name(), "\": "), status);
  }

  absl::Status Await(Flight& flight) const {
    for (Backoff backoff;; backoff.Pause()) {
      COHORT_ASSIGN_OR_RETURN(const bool done, flight.Advance());
      if (done) return absl::OkStatus();
      if (failed()) return failure();
      COHORT_RETURN_IF_ERROR(CheckInTime());
    }
  }

  void Hold(std::function<bool()> try_free) {
    *held_ = true;
    Quarantine([try_free = std::move(try_free), held = held_] {
      *held = !try_free();
      return !*held;
    });
  }

  std::shared_ptr<const MPI_Comm> parent_ ABSL_GUARDED_BY(call_mutex_);
  MPI_Comm comm_ ABSL_GUARDED_BY(call_mutex_) = MPI_COMM_NULL;
  Signal creation_ended_;
  int64_t collectives_ ABSL_GUARDED_BY(call_mutex_) = 0;
  std::shared_ptr<Flight> given_up_ ABSL_GUARDED_BY(call_mutex_);
  std::atomic<bool> gave_up_ = false;  // With requests that MPI had not ended.
  // Whether the quarantine has something of it.
  const std::shared_ptr<std::atomic<bool>> held_ = std::make_shared<std::atomic<bool>>(false);
};

class HostBackend : public CollectiveBackend {
 public:
  explicit HostBackend(std::weak_ptr<const MPI_Comm> parent) : parent_(std::move(parent)) {}

  std::shared_ptr<Communicator> NewCommunicator(const CommunicatorSpec& spec,
                                                const MulticastPlan& /*plan*/,
                                                std::shared_ptr<Communicator> /*parent*/) override {
    return std::make_shared<HostCommunicator>(spec, parent_.lock());
  }

 private:
  const std::weak_ptr<const MPI_Comm> parent_;
};

}  // namespace

std::shared_ptr<CollectiveBackend> NewHostBackend(std::weak_ptr<const MPI_Comm> parent) {
  return std::make_shared<HostBackend>(std::move(parent));
}

}  // namespace cohort::internal
