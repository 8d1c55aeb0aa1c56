#include "tools/mpi_job.h"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/strings/str_cat.h"
#include "gpu/driver.h"

namespace cohort::tools {

Fuse::Fuse(const char* call, absl::Duration limit)
    : thread_([call, limit, done = done_.get_future()] {
        if (done.wait_for(absl::ToChronoMilliseconds(limit)) == std::future_status::ready) return;
        std::fprintf(stderr,
                     "%s did not return within %s: another rank is lost, frozen or not running "
                     "this program; check mpirun's messages, or raise --deadline\n",
                     call, absl::FormatDuration(limit).c_str());
        std::_Exit(kExitFailure);
      }) {}

absl::Duration TimeToStart(absl::Duration deadline) {
  return std::clamp(deadline, absl::Seconds(20), absl::Hours(24));
}

absl::StatusOr<std::unique_ptr<MpiJob>> MpiJob::Start(bool share_gpu, absl::Duration deadline) {
  if (share_gpu) {
    // Before MPI starts threads that read the environment, and so before the rank is known.
    setenv("NCCL_HOSTID", absl::StrCat("cohort-", getpid()).c_str(), /*replace=*/1);
    setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
    setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
  }
  int level = MPI_THREAD_SINGLE;
  if (const Fuse fuse("MPI_Init_thread", TimeToStart(deadline));
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level) != MPI_SUCCESS) {
    return absl::UnavailableError("MPI_Init_thread failed; check that `mpirun -n 2 true` works");
  }
  std::unique_ptr<MpiJob> job(new MpiJob(share_gpu, deadline));
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, &job->rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &job->size_);
  if (level < MPI_THREAD_MULTIPLE) {
    return absl::FailedPreconditionError(
        "this MPI does not offer MPI_THREAD_MULTIPLE, which Cohort's tools need; use OpenMPI 4.1 "
        "or later");
  }
  return job;
}

MpiJob::~MpiJob() {
  const Fuse fuse("MPI_Finalize", TimeToStart(deadline_));
  MPI_Finalize();
}

std::optional<int> MpiJob::device() const {
  if (!share_gpu_) return std::nullopt;
  const absl::StatusOr<const gpu::Driver*> driver = gpu::Driver::Load();
  int count = 0;
  if (!driver.ok() || (*driver)->cuDeviceGetCount(&count) != CUDA_SUCCESS || count == 0) {
    return std::nullopt;
  }
  return rank_ % count;
}

bool MpiJob::IsFirstRank() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::string_view(rank) == "0";
  }
  return true;
}

void AddShareGpuFlag(CommandLine& cli, bool* target) {
  cli.Add("share_gpu", target,
          "lets several ranks of one machine use the same GPU; NCCL then talks over loopback "
          "sockets, without NVLink or NVLS");
}

}  // namespace cohort::tools
