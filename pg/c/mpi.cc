#include "pg/mpi.h"

#include "absl/strings/str_cat.h"
#include "base/launcher.h"
#include "pg/c/handles.h"
#include "pg/c_api_mpi.h"
#include "pg/coordination/mpi/status.h"

namespace {

bool Initialized() {
  int flag = 0;
  MPI_Initialized(&flag);
  return flag != 0;
}

bool Finalized() {
  int flag = 0;
  MPI_Finalized(&flag);
  return flag != 0;
}

// MPI ends the process if it is called at any other time.
absl::Status CheckRunning() {
  COHORT_RETURN_IF_ERROR(cohort::internal::SameMpi());
  if (Finalized())
    return absl::FailedPreconditionError("MPI has been finalized, and cannot restart");
  if (!Initialized()) return absl::FailedPreconditionError("initialize MPI first");
  return absl::OkStatus();
}

// Under another MPI's launcher, each process takes itself for the whole job.
absl::Status CheckNotAlone(const cohort::internal::Launcher* launcher) {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (launcher == nullptr || launcher->size() == 1 || size > 1) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      launcher->name, " has started ", launcher->size(), " ranks, but MPI sees no other; use the ",
      "mpirun of the MPI that Cohort was built with, or a store bootstrap"));
}

}  // namespace

using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_mpi_bootstrap(MPI_Comm comm, cohort_bootstrap** bootstrap) {
  return Guard([&] {
    COHORT_REQUIRE(bootstrap);
    *bootstrap = new cohort_bootstrap{cohort::MpiBootstrap(comm)};
    return absl::OkStatus();
  });
}

cohort_error* cohort_group_mpi(const cohort_group* group, MPI_Comm* comm) {
  return Guard([&] {
    COHORT_REQUIRE(group);
    COHORT_REQUIRE(comm);
    COHORT_ASSIGN_OR_RETURN(*comm, cohort::MpiCommOf(group->group));
    return absl::OkStatus();
  });
}

cohort_error* cohort_borrow_mpi(cohort_registry* registry, MPI_Comm comm, const int* members,
                                size_t member_count, const char* name, const char* site,
                                cohort_group** group) {
  return Guard([&] {
    COHORT_REQUIRE(registry);
    COHORT_REQUIRE(group);
    COHORT_ASSIGN_OR_RETURN(const auto list, List(members, member_count, "members"));
    return HandOutGroup(registry->registry->Borrow(cohort::Native(comm), list,
                                                   Text(name, "borrowed"), SiteOf(site)),
                        group);
  });
}

cohort_error* cohort_mpi_initialize(bool* started, int* world) {
  return Guard([&] {
    COHORT_REQUIRE(started);
    COHORT_REQUIRE(world);
    COHORT_RETURN_IF_ERROR(SameMpi());
    const Launcher* const launcher = FindLauncher(Launcher::kMpi);
    const bool start = !Initialized();
    int level = 0;
    if (start && MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level) != MPI_SUCCESS) {
      return absl::UnavailableError("MPI_Init_thread failed; start the program with mpirun");
    }
    COHORT_RETURN_IF_ERROR(CheckRunning());
    if (start) COHORT_RETURN_IF_ERROR(CheckNotAlone(launcher));
    *started = start;
    *world = MPI_Comm_c2f(MPI_COMM_WORLD);
    return absl::OkStatus();
  });
}

cohort_error* cohort_mpi_finalize() {
  return Guard([] {
    if (!CheckRunning().ok() || MPI_Finalize() == MPI_SUCCESS) return absl::OkStatus();
    return absl::InternalError("MPI_Finalize failed");
  });
}

cohort_error* cohort_mpi_bootstrap_fortran(int comm, cohort_bootstrap** bootstrap) {
  if (cohort_error* error = Guard(CheckRunning)) return error;
  return cohort_mpi_bootstrap(MPI_Comm_f2c(comm), bootstrap);
}
