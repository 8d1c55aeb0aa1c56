#include "tools/common/any_job.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_split.h"
#include "base/launcher.h"
#include "base/status.h"
#include "pg/store.h"
#include "tools/common/command.h"
#include "tools/common/store_job.h"

namespace cohort::tools {
namespace {

// As in mpi_plugin.cc.
using StartMpiJob = void (*)(bool, const absl::Duration*, absl::StatusOr<std::unique_ptr<Job>>*);

// MPI's own plugins look for its symbols among the global ones.
void* LoadLibrary(const std::string& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL); }

// An MPI in a prefix of its own, such as a conda environment, is often unknown to the loader.
bool LoadBesideMpirun(const std::string& library) {
  for (const std::string_view folder :
       absl::StrSplit(absl::NullSafeStringView(std::getenv("PATH")), ':', absl::SkipEmpty())) {
    std::error_code error;
    const auto mpirun = std::filesystem::canonical(absl::StrCat(folder, "/mpirun"), error);
    if (!error) return LoadLibrary(mpirun.parent_path() / "../lib" / library) != nullptr;
  }
  return false;
}

absl::StatusOr<StartMpiJob> LoadMpi() {
  COHORT_ASSIGN_OR_RETURN(const std::string path, FindBesideTool("libcohort-tools-mpi.so"));
  void* plugin = LoadLibrary(path);
  if (plugin == nullptr) {
    const std::string cause = dlerror();  // It starts with the library that is missing.
    if (cause.starts_with("libmpi") && LoadBesideMpirun(cause.substr(0, cause.find(':')))) {
      plugin = LoadLibrary(path);
    }
    if (plugin == nullptr) {
      return Usage("MPI cannot be loaded: ", cause,
                   "; put the mpirun of the MPI that this tool was built with on the PATH, or use "
                   "--bootstrap=store");
    }
  }
  void* const entry = dlsym(plugin, "cohort_start_mpi_job");
  if (entry == nullptr) return Usage(path, " is not this tool's; install Cohort again");
  return reinterpret_cast<StartMpiJob>(entry);
}

// MPI where the launcher can start it, since only it brings the host backend.
bool PrefersMpi() {
  using internal::Launcher;
  const Launcher* launcher = internal::FindLauncher();
  if (launcher != nullptr && launcher->size() == 1) launcher = nullptr;  // MPI can start alone.
  if (launcher != nullptr && launcher->family != Launcher::kSlurm) {
    return launcher->family == Launcher::kMpi;
  }
  if (!absl::NullSafeStringView(std::getenv("COHORT_STORE")).empty()) return false;
  if (launcher == nullptr || std::getenv("PMIX_RANK") != nullptr) return true;
  // Few MPIs speak srun's PMI-2, so it is the last resort.
  return std::getenv("PMI_RANK") != nullptr && !EnvironmentBootstrap().ok();
}

}  // namespace

void AddBootstrapFlag(CommandLine& cli, std::string* target) {
  cli.AddChoice("bootstrap", target,
                "how the ranks meet: over MPI, or on the store in COHORT_STORE, which one node "
                "does not need; auto goes by the launcher",
                {"auto", "mpi", "store"});
}

absl::StatusOr<std::unique_ptr<Job>> StartJob(std::string_view bootstrap, bool share_gpu,
                                              absl::Duration deadline) {
  if (bootstrap == "store" || (bootstrap == "auto" && !PrefersMpi())) {
    return StartStoreJob(share_gpu, deadline);
  }
  const absl::StatusOr<StartMpiJob> start = LoadMpi();
  absl::StatusOr<std::unique_ptr<Job>> job;
  if (start.ok()) {
    (*start)(share_gpu, &deadline, &job);
    return job;
  }
  // A launcher that only MPI knows would leave each process a job of its own.
  const bool unknown = internal::FindLauncher() == nullptr && std::getenv("PMIX_RANK") != nullptr;
  if (bootstrap == "mpi" || unknown) return start.status();
  job = StartStoreJob(share_gpu, deadline);
  if (job.ok()) return job;
  return internal::Annotate("", job.status(), absl::StrCat(". Also, ", start.status().message()));
}

}  // namespace cohort::tools
