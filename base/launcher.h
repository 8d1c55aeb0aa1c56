#pragma once

#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

// What a launcher tells its processes through their environment. It needs no library but the
// standard one, so that cohort-watch can inject it into any program.
namespace cohort::internal {

// The variable's value, or -1 if it is unset or no int.
inline int NumberInEnvironment(const char* variable) {
  const char* const text = std::getenv(variable);
  if (text == nullptr) return -1;
  const char* const end = text + std::strlen(text);
  int value = -1;
  return std::from_chars(text, end, value).ptr == end ? value : -1;
}

struct Launcher {
  enum Family { kTorch, kMpi, kSlurm };

  int rank() const { return NumberInEnvironment(rank_variable); }
  int size() const { return NumberInEnvironment(size_variable); }
  bool present() const { return rank() >= 0 && rank() < size(); }
  // These two are -1 if the launcher does not tell.
  int local_rank() const { return NumberInEnvironment(local_rank_variable); }
  int local_size() const { return NumberInEnvironment(local_size_variable); }

  Family family;
  const char* name;
  const char* rank_variable;
  const char* size_variable;
  const char* local_rank_variable;
  const char* local_size_variable;
};

// In the order in which they usually start one another, the last first.
inline constexpr auto kLaunchers = std::to_array<Launcher>({
    {Launcher::kTorch, "torchrun, or a launcher like it", "RANK", "WORLD_SIZE", "LOCAL_RANK",
     "LOCAL_WORLD_SIZE"},
    {Launcher::kMpi, "Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {Launcher::kMpi, "a PMI launcher, such as MPICH's mpiexec (Hydra) or srun --mpi=pmi2",
     "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {Launcher::kMpi, "MPICH's mpiexec (Hydra)", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
     "MPI_LOCALRANKID", ""},
    {Launcher::kMpi, "MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE",
     "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {Launcher::kSlurm, "Slurm's srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""},
});
inline constexpr Launcher kSlurmJob = {Launcher::kSlurm, "Slurm's srun",  "SLURM_PROCID",
                                       "SLURM_NTASKS",   "SLURM_LOCALID", ""};

// The launcher of that family nearest to this process, or null.
inline const Launcher* FindLauncher(Launcher::Family family) {
  for (const Launcher& launcher : kLaunchers) {
    if (launcher.family == family && launcher.present()) return &launcher;
  }
  // A batch script and salloc's shell have these too, but are one process, and in no numbered step.
  const bool in_step = kSlurmJob.rank() > 0 || NumberInEnvironment("SLURM_STEP_ID") >= 0;
  return family == Launcher::kSlurm && kSlurmJob.present() && in_step ? &kSlurmJob : nullptr;
}

// The first of any family, or null.
inline const Launcher* NearestLauncher() {
  for (const Launcher::Family family : {Launcher::kTorch, Launcher::kMpi, Launcher::kSlurm}) {
    if (const Launcher* const launcher = FindLauncher(family)) return launcher;
  }
  return nullptr;
}

// The launcher whose ranks make up this process's job, or null.
inline const Launcher* FindLauncher() {
  const Launcher* const torch = FindLauncher(Launcher::kTorch);
  const Launcher* const slurm = FindLauncher(Launcher::kSlurm);
  const Launcher* outer = FindLauncher(Launcher::kMpi);
  // srun speaks PMI too, but does not say which ranks are local as an mpirun does.
  if (outer == nullptr || (slurm && outer->local_rank() < 0 && outer->size() == slurm->size())) {
    outer = slurm;
  }
  if (torch == nullptr) return outer;
  if (outer == nullptr || std::getenv("TORCHELASTIC_RUN_ID") != nullptr) return torch;
  // Scripts copy another launcher's numbers into RANK and WORLD_SIZE, and containers set the two
  // for an mpirun that is started inside.
  const bool inherited = outer->family == Launcher::kMpi && torch->local_rank() < 0;
  return inherited || outer->size() == torch->size() ? outer : torch;
}

}  // namespace cohort::internal
