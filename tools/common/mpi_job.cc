#include "tools/common/mpi_job.h"

#include <dlfcn.h>
#include <mpi.h>

#include <atomic>
#include <filesystem>
#include <string>

#include "base/launcher.h"
#include "pg/mpi.h"
#include "tools/common/mpi_mailbox.h"

namespace cohort::tools {
namespace {

// A global, since MPI's functions have nowhere else to look.
std::atomic<int64_t> mpi_communicators = 0;

int CountNew(int result, const MPI_Comm* made) {
  if (result == MPI_SUCCESS && *made != MPI_COMM_NULL) ++mpi_communicators;
  return result;
}

// What is wrong if MPI turns out to have one rank: each of a launcher's processes would then be a
// job of its own, and pass without testing anything. Ask before MPI adds to the environment.
absl::Status IfMpiHasOneRank() {
  const internal::Launcher* const launcher = internal::FindLauncher();
  if (launcher == nullptr || launcher->size() == 1) return absl::OkStatus();
  return Usage(
      "this is rank ", launcher->rank(), " of ", launcher->size(), " from ", launcher->name, " (",
      launcher->size_variable, "=", launcher->size(),
      "), but MPI sees no other rank, so each would run alone and test nothing; use the mpirun of "
      "the MPI that this tool was built with, as in `mpirun -n ",
      launcher->size(),
      " ...`, or `mpirun -n 1 ...` for one rank. cohort-stress and cohort-doctor also take "
      "--bootstrap=store");
}

}  // namespace

MpiJob::MpiJob(bool share_gpu, absl::Duration deadline) : Job(share_gpu), deadline_(deadline) {}

absl::StatusOr<std::unique_ptr<MpiJob>> MpiJob::Start(bool share_gpu, absl::Duration deadline) {
  std::unique_ptr<MpiJob> job(new MpiJob(share_gpu, deadline));
  absl::Status if_alone = IfMpiHasOneRank();
  int level = MPI_THREAD_SINGLE;
  if (const Fuse fuse("MPI_Init_thread", TimeToStart(deadline));
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level) != MPI_SUCCESS) {
    return absl::UnavailableError("MPI_Init_thread failed; check that `mpirun -n 2 true` works");
  }
  job->initialized_ = true;
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, &job->rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &job->size_);
  if (job->size_ == 1 && !if_alone.ok()) return if_alone;
  if (level < MPI_THREAD_MULTIPLE) {
    return absl::FailedPreconditionError(
        "this MPI does not offer MPI_THREAD_MULTIPLE, which Cohort's tools need; use OpenMPI 4.1 "
        "or later");
  }
  return job;
}

MpiJob::~MpiJob() {
  if (!initialized_) return;
  const Fuse fuse("MPI_Finalize", TimeToStart(deadline_));
  MPI_Finalize();
}

Mailbox& MpiJob::NewMailbox(int tag) {
  return *mailboxes_.emplace_back(std::make_unique<MpiMailbox>(tag));
}

absl::StatusOr<std::unique_ptr<Bootstrap>> MpiJob::NewBootstrap() const {
  return MpiBootstrap(MPI_COMM_WORLD);
}

std::map<std::string, std::string> MpiJob::Describe() const {
  char version[MPI_MAX_LIBRARY_VERSION_STRING] = {};
  int length = 0;
  MPI_Get_library_version(version, &length);
  // The rest names whoever built it.
  const std::string text = version;
  std::map<std::string, std::string> facts = {
      {"bootstrap", "mpi"}, {"mpi.version", text.substr(0, text.find_first_of(",\n"))}};
  if (Dl_info info; dladdr(dlsym(RTLD_DEFAULT, "PMPI_Init_thread"), &info) != 0) {
    // The file behind any links, whose name holds the full version.
    std::error_code error;
    const std::string real = std::filesystem::canonical(info.dli_fname, error);
    facts["mpi.path"] = error ? info.dli_fname : real;
  }
  return facts;
}

std::optional<int64_t> MpiJob::LiveMpiCommunicators() const { return mpi_communicators.load(); }

absl::Status MpiJob::LeakMpiCommunicator() const {
  MPI_Comm communicator = MPI_COMM_NULL;
  if (MPI_Comm_dup(MPI_COMM_SELF, &communicator) == MPI_SUCCESS) return absl::OkStatus();
  return absl::ResourceExhaustedError("MPI_Comm_dup failed");
}

void MpiJob::Abandon(int status, bool end_all) {
  // Nothing less makes mpirun end a frozen rank when it was told to let the job go on.
  if (end_all) MPI_Abort(MPI_COMM_WORLD, status);
}

}  // namespace cohort::tools

// Communicators are counted through MPI's profiling interface, whoever asks for them.

using cohort::tools::CountNew;

int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* made) {
  return CountNew(PMPI_Comm_dup(comm, made), made);
}

int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* made, MPI_Request* request) {
  const int result = PMPI_Comm_idup(comm, made, request);
  if (result == MPI_SUCCESS) ++cohort::tools::mpi_communicators;
  return result;
}

int MPI_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm* made) {
  return CountNew(PMPI_Comm_create(comm, group, made), made);
}

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm* made) {
  return CountNew(PMPI_Comm_create_group(comm, group, tag, made), made);
}

int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm* made) {
  return CountNew(PMPI_Comm_split(comm, color, key, made), made);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm* made) {
  return CountNew(PMPI_Comm_split_type(comm, type, key, info, made), made);
}

int MPI_Comm_free(MPI_Comm* comm) {
  const int result = PMPI_Comm_free(comm);
  if (result == MPI_SUCCESS) --cohort::tools::mpi_communicators;
  return result;
}
