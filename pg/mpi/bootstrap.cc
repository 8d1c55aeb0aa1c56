// Joins the MPI transport and the host backend, which need not know of each other.
#include "pg/backend/host/host_communicator.h"
#include "pg/coordination/errors.h"
#include "pg/coordination/mpi/transport.h"
#include "pg/mpi.h"

namespace cohort {
namespace internal {
namespace {

class MpiWithHostBackend : public MpiTransport {
 public:
  using MpiTransport::MpiTransport;

  std::shared_ptr<CollectiveBackend> host_backend() override { return NewHostBackend(comm()); }
};

}  // namespace
}  // namespace internal

std::unique_ptr<Bootstrap> MpiBootstrap(MPI_Comm comm) {
  return std::make_unique<internal::MpiWithHostBackend>(comm);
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
