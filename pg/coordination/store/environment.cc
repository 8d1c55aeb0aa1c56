// The bootstrap that a launcher's environment describes.

#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <initializer_list>

#include "absl/strings/str_cat.h"
#include "base/launcher.h"
#include "base/process.h"
#include "base/status.h"
#include "base/wire.h"
#include "pg/store.h"

namespace cohort {
namespace internal {
namespace {

constexpr size_t kLongestJobId = 40;  // With escapes, a key must fit a file's name.

std::string Variable(const char* name) {
  return std::string(absl::NullSafeStringView(std::getenv(name)));
}

// Without this, each process that has a mistake in the two would be a job of its own.
absl::Status CheckRankVariables() {
  const Launcher& torch = kLaunchers[0];
  const std::string rank = Variable(torch.rank_variable), size = Variable(torch.size_variable);
  if (rank.empty() && (size.empty() || torch.size() == 1)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("RANK is \"", rank, "\" and WORLD_SIZE is \"", size,
                   "\"; set both, with 0 <= RANK < WORLD_SIZE, or neither for a job of one rank"));
}

bool OnOneNode(const Launcher& launcher) {
  if (launcher.size() == 1) return true;
  if (launcher.local_size() > 0) return launcher.local_size() == launcher.size();
  if (launcher.family == Launcher::kSlurm) {
    const int nodes = NumberInEnvironment("SLURM_STEP_NUM_NODES");
    return (nodes > 0 ? nodes : NumberInEnvironment("SLURM_NNODES")) == 1;
  }
  const std::string master = Variable("MASTER_ADDR");
  return launcher.family == Launcher::kTorch &&
         (master == "localhost" || master == "::1" || master.starts_with("127."));
}

// Hydra names no job in the environment, but the other end of its socket is the job's one process
// on this node.
pid_t PmiServer() {
  ucred peer = {};
  socklen_t size = sizeof peer;
  getsockopt(NumberInEnvironment("PMI_FD"), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid;
}

// The same on all ranks, and different for jobs that run at once. An attempt needs no name: the
// handshake gives each its own keys. torchrun's count of restarts can differ between nodes.
std::string JobId(const Launcher* launcher) {
  uint64_t hash = 0;
  const auto mix = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) hash = StableHash(hash, absl::StrCat(name, "=", Variable(name)));
  };
  if (std::string given = Variable("COHORT_JOB_ID"); !given.empty()) {
    if (given.size() <= kLongestJobId) return given;
    mix({"COHORT_JOB_ID"});
  } else if (launcher == nullptr || launcher->size() == 1) {
    hash = StableHash(getpid(), MachineName());
  } else if (launcher->family == Launcher::kTorch) {
    mix({"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"});
    // Any number of machines can have a job at localhost:29500.
    if (launcher->local_size() == launcher->size()) hash = StableHash(hash, MachineName());
  } else if (launcher->family == Launcher::kSlurm) {
    mix({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"});
  } else {
    mix({"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri", "SLURM_JOB_ID"});
    if (OnOneNode(*launcher) && PmiServer() != 0)
      hash = StableHash(hash + PmiServer(), MachineName());
  }
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

absl::StatusOr<std::shared_ptr<KeyValueStore>> StoreOf(const Launcher* launcher) {
  if (const std::string address = Variable("COHORT_STORE"); !address.empty()) {
    auto store = OpenStore(address);
    if (store.ok()) return store;
    return Annotate("COHORT_STORE: ", store.status());
  }
  if (launcher == nullptr || OnOneNode(*launcher)) {
    return OpenStore(access("/dev/shm", W_OK) == 0 ? "file:///dev/shm" : "file:///tmp");
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "this is rank ", launcher->rank(), " of ", launcher->size(), " from ", launcher->name, " (",
      launcher->size_variable, "=", launcher->size(),
      "), and the others may be on other nodes; set COHORT_STORE to redis://HOST:PORT, or to "
      "file:///FOLDER on a file system that all ranks share"));
}

}  // namespace
}  // namespace internal

absl::StatusOr<Launch> EnvironmentBootstrap(std::string_view name) {
  const internal::Launcher* const launcher = internal::FindLauncher();
  Launch launch = {.bootstrap = nullptr, .rank = 0, .size = 1, .local_rank = 0};
  if (launcher == nullptr) {
    COHORT_RETURN_IF_ERROR(internal::CheckRankVariables());
  } else {
    launch.rank = launcher->rank();
    launch.size = launcher->size();
    launch.local_rank = launcher->local_rank();
    if (launch.local_rank < 0 && internal::OnOneNode(*launcher)) launch.local_rank = launch.rank;
  }
  COHORT_ASSIGN_OR_RETURN(auto store, internal::StoreOf(launcher));
  launch.bootstrap = StoreBootstrap(std::move(store), launch.rank, launch.size,
                                    absl::StrCat("cohort/", internal::JobId(launcher), "/", name));
  return launch;
}

}  // namespace cohort
