#include <list>

#include "pg/core/errors.h"
#include "pg/core/transport.h"
#include "pg/mpi.h"
#include "pg/mpi/host_communicator.h"

namespace cohort {
namespace internal {
namespace {

constexpr int kTag = 0;
// How long the last messages, such as word of an abort, get to leave.
constexpr absl::Duration kLinger = absl::Milliseconds(200);

// Nonblocking point-to-point messages on a duplicate of the caller's communicator. A receive is
// posted only for a message that has been seen, so none is left waiting by a timeout.
class MpiTransport : public Transport {
 public:
  explicit MpiTransport(MPI_Comm source) : source_(source) {}

  ~MpiTransport() override {
    if (comm_ == nullptr || !MpiRunning().ok()) return;
    const absl::Time until = absl::Now() + kLinger;
    for (Backoff backoff; Poll().ok() && !outgoing_.empty() && absl::Now() < until;)
      backoff.Pause();
    if (outgoing_.empty() && incoming_.empty()) return;
    outgoing_.splice(outgoing_.end(), incoming_);
    KeepForMpi(std::make_shared<std::list<Parcel>>(std::move(outgoing_)));
  }

  absl::Status Connect(absl::Time deadline) override {
    COHORT_RETURN_IF_ERROR(MpiRunning());
    int inter = 0;
    if (source_ != MPI_COMM_NULL) {
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_test_inter, source_, &inter));
    }
    if (source_ == MPI_COMM_NULL || inter != 0) {
      return absl::InvalidArgumentError(
          "MpiBootstrap was given MPI_COMM_NULL or an intercommunicator; pass an ordinary one");
    }
    int level = MPI_THREAD_SINGLE;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Query_thread, &level));
    thread_safe_ = level == MPI_THREAD_MULTIPLE;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_rank, source_, &rank_));
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_size, source_, &size_));

    const auto duplicate = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Comm_idup, source_, duplicate.get(), &request));
    Backoff backoff;
    for (int done = 0; done == 0; backoff.Pause()) {
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Test, &request, &done, MPI_STATUS_IGNORE));
      if (done != 0 || absl::Now() < deadline) continue;
      KeepForMpi(duplicate);
      return absl::DeadlineExceededError(
          "Create timed out duplicating the MPI communicator, which does not tell who is missing; "
          "call it on all of the communicator's ranks, or raise the deadline");
    }
    comm_.reset(new MPI_Comm(*duplicate), [](MPI_Comm* comm) {
      if (MpiRunning().ok()) MPI_Comm_free(comm);
      delete comm;
    });
    return COHORT_MPI(MPI_Comm_set_errhandler, *comm_, MPI_ERRORS_RETURN);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool thread_safe() const override { return thread_safe_; }
  absl::Status Usable() const override { return MpiRunning(); }
  bool has_host_backend() const override { return true; }

  std::shared_ptr<Communicator> NewHostCommunicator(const CommunicatorSpec& spec) override {
    return internal::NewHostCommunicator(spec, comm_);
  }

  absl::Status Post(int to, std::string bytes) override {
    Parcel& parcel = outgoing_.emplace_back(Parcel{{to, std::move(bytes)}});
    return COHORT_MPI(MPI_Isend, parcel.message.bytes.data(),
                      static_cast<int>(parcel.message.bytes.size()), MPI_BYTE, to, kTag, *comm_,
                      &parcel.request);
  }

  absl::StatusOr<std::optional<Message>> Poll() override {
    // A send that failed, to a dead rank say, is as finished as one that worked.
    outgoing_.remove_if([](Parcel& parcel) { return Done(parcel).value_or(true); });
    // A probe that finds nothing may have brought a message in, so it takes two to be sure.
    for (int misses = 0; misses < 2;) {
      int found = 0;
      MPI_Message match = MPI_MESSAGE_NULL;
      MPI_Status status;
      COHORT_RETURN_IF_ERROR(
          COHORT_MPI(MPI_Improbe, MPI_ANY_SOURCE, kTag, *comm_, &found, &match, &status));
      misses += 1 - found;
      if (found == 0) continue;
      int bytes = 0;
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Get_count, &status, MPI_BYTE, &bytes));
      Parcel& parcel =
          incoming_.emplace_back(Parcel{{status.MPI_SOURCE, std::string(bytes, '\0')}});
      COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Imrecv, parcel.message.bytes.data(), bytes, MPI_BYTE,
                                        &match, &parcel.request));
    }
    // A sender that froze halfway through a message holds up its own later ones, and no others.
    std::vector<int> held_up;
    for (auto parcel = incoming_.begin(); parcel != incoming_.end(); ++parcel) {
      if (std::ranges::count(held_up, parcel->message.from) > 0) continue;
      if (Done(*parcel).value_or(false)) {
        Message message = std::move(parcel->message);
        incoming_.erase(parcel);
        return message;
      }
      held_up.push_back(parcel->message.from);
    }
    return std::nullopt;
  }

 private:
  struct Parcel {
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  static absl::StatusOr<bool> Done(Parcel& parcel) {
    int done = 0;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Test, &parcel.request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  const MPI_Comm source_;
  std::shared_ptr<MPI_Comm> comm_;
  int rank_ = 0;
  int size_ = 0;
  bool thread_safe_ = false;
  std::list<Parcel> outgoing_;
  std::list<Parcel> incoming_;
};

}  // namespace
}  // namespace internal

std::unique_ptr<Bootstrap> MpiBootstrap(MPI_Comm comm) {
  return std::make_unique<internal::MpiTransport>(comm);
}

absl::StatusOr<MPI_Comm> MpiCommOf(const Group& group) {
  if (!group.stale() && group.backend() != Backend::kHost) {
    return absl::FailedPreconditionError(absl::StrCat(
        "group \"", group.name(), "\" is on the NCCL backend; ask for nccl(), or use a CPU twin"));
  }
  COHORT_ASSIGN_OR_RETURN(const NativeCommunicator native, group.native());
  return MPI_Comm_f2c(static_cast<MPI_Fint>(native.handle));
}

NativeCommunicator Native(MPI_Comm comm) {
  return {Backend::kHost, internal::MpiRunning().ok() ? MPI_Comm_c2f(comm) : 0};
}

}  // namespace cohort
