#include "pg/coordination/mpi/transport.h"

#include <algorithm>
#include <list>
#include <utility>
#include <vector>

#include "base/deadline.h"
#include "pg/coordination/mpi/quarantine.h"
#include "pg/coordination/mpi/status.h"

namespace cohort::internal {

constexpr int kTag = 0;

// Nonblocking point-to-point messages on a duplicate of the caller's communicator. A receive is
// posted only for a message that has been seen, so none is left waiting by a timeout.
class Line {
 public:
  explicit Line(MPI_Comm comm) : comm_(comm) {}

  const MPI_Comm& comm() const { return comm_; }

  // A synchronous send is done only once it has been received, which is what TryClose needs.
  absl::Status Post(int to, std::string bytes) {
    Parcel& parcel = outgoing_.emplace_back(Parcel{{to, std::move(bytes)}});
    return COHORT_MPI(MPI_Issend, parcel.message.bytes.data(),
                      static_cast<int>(parcel.message.bytes.size()), MPI_BYTE, to, kTag, comm_,
                      &parcel.request);
  }

  absl::StatusOr<std::optional<Transport::Packet>> Poll() {
    // A teardown has a send for each group, so a poll looks at all only when they have doubled.
    while (!outgoing_.empty() && Sent(outgoing_.front())) outgoing_.pop_front();
    if (outgoing_.size() > 2 * left_by_sweep_) SweepSent();
    // A probe that finds nothing may have brought a message in, so it takes two to be sure.
    for (int misses = 0; misses < 2;) {
      int found = 0;
      MPI_Message match = MPI_MESSAGE_NULL;
      MPI_Status status;
      COHORT_RETURN_IF_ERROR(
          COHORT_MPI(MPI_Improbe, MPI_ANY_SOURCE, kTag, comm_, &found, &match, &status));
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
      if (Done(parcel->request).value_or(false)) {
        Transport::Packet message = std::move(parcel->message);
        incoming_.erase(parcel);
        return message;
      }
      held_up.push_back(parcel->message.from);
    }
    return std::nullopt;
  }

  // Each rank enters a barrier once all its messages have been received, and keeps receiving. When
  // the barrier ends, nothing is on its way anywhere.
  bool TryClose() {
    if (comm_ == MPI_COMM_NULL) return true;
    while (Poll().value_or(std::nullopt)) {
    }
    SweepSent();
    if (!outgoing_.empty()) return false;
    if (!std::exchange(in_barrier_, true)) MPI_Ibarrier(comm_, &barrier_);
    if (!Done(barrier_).value_or(false) || !incoming_.empty()) return false;
    MPI_Comm_free(&comm_);
    return true;
  }

  static absl::StatusOr<bool> Done(MPI_Request& request) {
    int done = 0;
    COHORT_RETURN_IF_ERROR(COHORT_MPI(MPI_Test, &request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

 private:
  struct Parcel {
    Transport::Packet message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  // A send that failed, to a dead rank say, is as finished as one that worked.
  static bool Sent(Parcel& parcel) { return Done(parcel.request).value_or(true); }

  void SweepSent() {
    outgoing_.remove_if(Sent);
    left_by_sweep_ = outgoing_.size();
  }

  MPI_Comm comm_;
  size_t left_by_sweep_ = 0;
  std::list<Parcel> outgoing_;
  std::list<Parcel> incoming_;
  bool in_barrier_ = false;
  MPI_Request barrier_ = MPI_REQUEST_NULL;
};

namespace {

// Two duplications of one communicator at once get mixed up, so one that timed out is dealt with
// first. If the missing ranks have joined it since, it was their earlier attempt, and is closed.
// Otherwise it is what they will join now.
absl::StatusOr<MPI_Comm> Duplicate(MPI_Comm source, Instant deadline) {
  std::unique_ptr<Duplication> duplication = TakeDuplication(source);
  if (duplication != nullptr && Line::Done(duplication->request).value_or(false)) {
    Quarantine([line = std::make_shared<Line>(duplication->copy)] { return line->TryClose(); });
    duplication = nullptr;
  }
  if (duplication == nullptr) {
    duplication = std::make_unique<Duplication>();
    COHORT_RETURN_IF_ERROR(
        COHORT_MPI(MPI_Comm_idup, source, &duplication->copy, &duplication->request));
  }
  Backoff backoff;
  do {
    COHORT_ASSIGN_OR_RETURN(const bool done, Line::Done(duplication->request));
    if (done) return duplication->copy;
    backoff.Pause();
  } while (Now() < deadline);
  KeepDuplication(source, std::move(duplication));
  return absl::DeadlineExceededError(
      "Create timed out duplicating the MPI communicator, which does not tell who is missing; "
      "call it on all of the communicator's ranks, or raise the deadline");
}

}  // namespace

absl::Status MpiTransport::Connect(Instant deadline) {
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

  COHORT_ASSIGN_OR_RETURN(MPI_Comm duplicate, Duplicate(source_, deadline));
  line_ = std::make_shared<Line>(duplicate);
  return COHORT_MPI(MPI_Comm_set_errhandler, line_->comm(), MPI_ERRORS_RETURN);
}

absl::Status MpiTransport::Post(int to, std::string bytes) {
  return line_->Post(to, std::move(bytes));
}

absl::StatusOr<std::optional<Transport::Packet>> MpiTransport::Poll() {
  SweepQuarantine();
  return line_->Poll();
}

// What the other ranks' ends do not allow in time is left to a later sweep.
void MpiTransport::Close(Instant until) {
  const std::shared_ptr<Line> line = std::move(line_);
  if (line == nullptr || !MpiRunning().ok()) return;
  // A thread that is stuck making a sub-communicator still uses it.
  if (line.use_count() > 1) return KeepForMpi(line);
  until = std::min(until, Now() + timing::kLinger);
  for (Backoff backoff; !line->TryClose() && Now() < until;) backoff.Pause();
  Quarantine([line] { return line->TryClose(); });
  SweepQuarantine();
}

void MpiTransport::InBackground(absl::FunctionRef<void()> work) { UnlessFinalizing(work); }

absl::Status MpiTransport::Usable() const { return MpiRunning(); }

std::shared_ptr<const MPI_Comm> MpiTransport::comm() const { return {line_, &line_->comm()}; }

}  // namespace cohort::internal
