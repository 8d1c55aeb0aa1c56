// A program of raw NCCL and driver calls for cohort-watch to watch. Each argument is an action, or
// COUNTxACTION,ACTION,... to repeat some. The actions are in Act.

#include <mpi.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <vector>

#include "absl/strings/str_split.h"
#include "gpu/device.h"
#include "gpu/nccl.h"

namespace cohort::test {
namespace {

constexpr size_t kBytes = 2 << 20;

class Program {
 public:
  Program(int rank, int size) : rank_(rank), size_(size) {}

  absl::Status Run(int argc, char** argv) {
    COHORT_ASSIGN_OR_RETURN(device_, gpu::Device::Open(rank_));
    COHORT_ASSIGN_OR_RETURN(nccl_, gpu::Nccl::Load());
    const gpu::ScopedContext current(*device_);
    for (int i = 1; i < argc; ++i) {
      char* actions = nullptr;
      const int64_t count = std::strtol(argv[i], &actions, 10);
      const bool repeated = actions != argv[i];
      for (int64_t turn = 0; turn < (repeated ? count : 1); ++turn) {
        for (const std::string_view action : absl::StrSplit(actions + (repeated ? 1 : 0), ',')) {
          COHORT_RETURN_IF_ERROR(Act(action));
        }
      }
    }
    // As PyTorch does, which hides a leak from the balance at exit.
    while (!communicators_.empty()) COHORT_RETURN_IF_ERROR(Act("destroy"));
    return absl::OkStatus();
  }

 private:
  absl::Status Act(std::string_view action) {
    if (action == "world") return Make(rank_, size_);
    if (action == "self") return Make(0, 1);
    if (action == "multicast") {
      const CUmulticastObjectProp properties = {2, kBytes, 0, 0};
      CUmemGenericAllocationHandle handle = 0;
      return COHORT_CU(device_->driver(), cuMulticastCreate, &handle, &properties);
    }
    if (action == "destroy") {
      COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl_, ncclCommDestroy, communicators_.back()));
      communicators_.pop_back();
    } else if (action == "allocate") {
      COHORT_ASSIGN_OR_RETURN(memory_.emplace_back(), gpu::MakeDeviceMemory(device_, kBytes));
    } else if (action == "free") {
      memory_.pop_back();
    } else if (action == "work") {
      usleep(20'000);
    } else if (action == "starve") {
      rlimit limit = {};
      getrlimit(RLIMIT_NOFILE, &limit);
      const rlimit none = {0, limit.rlim_max};
      setrlimit(RLIMIT_NOFILE, &none);
      const absl::Status destroyed = Act("destroy");
      setrlimit(RLIMIT_NOFILE, &limit);
      return destroyed;
    } else if (action == "fork") {
      const pid_t child = fork();
      if (child == 0) _exit(0);
      waitpid(child, nullptr, 0);
    } else if (action == "kill") {
      std::raise(SIGKILL);
    } else if (action == "quit") {
      _exit(0);
    } else {
      return absl::InvalidArgumentError(action);
    }
    return absl::OkStatus();
  }

  absl::Status Make(int rank, int size) {
    ncclUniqueId id = {};
    if (rank == 0) COHORT_RETURN_IF_ERROR(COHORT_NCCL(*nccl_, ncclGetUniqueId, &id));
    if (size > 1) MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
    gpu::NcclConfig config;
    return COHORT_NCCL(*nccl_, ncclCommInitRankConfig, &communicators_.emplace_back(), size, id,
                       rank, config.get());
  }

  const int rank_;
  const int size_;
  std::shared_ptr<const gpu::Device> device_;
  const gpu::Nccl* nccl_ = nullptr;
  std::vector<ncclComm_t> communicators_;
  std::vector<gpu::DeviceMemory> memory_;
};

}  // namespace
}  // namespace cohort::test

int main(int argc, char** argv) {
  const bool launched = std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
  int rank = 0;
  int size = 1;
  if (launched) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }
  const absl::Status status = cohort::test::Program(rank, size).Run(argc, argv);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  if (launched) MPI_Finalize();
  return status.ok() ? 0 : 9;
}
