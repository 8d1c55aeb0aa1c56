// A benchmark: the CPU and memory that making and destroying many host groups takes. Run it
// under mpirun. It fails if ten times the groups take more than 15 times the CPU.
#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <ctime>
#include <fstream>

#include "pg/mpi.h"
#include "pg/registry.h"

namespace {

constexpr int kFew = 1000;
constexpr int kMany = 10 * kFew;

double ResidentMiB() {
  double all = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> all >> resident;
  return resident * static_cast<double>(getpagesize()) / (1 << 20);
}

// Gives the CPU seconds of all ranks together.
double Cycle(cohort::Registry& registry, int groups) {
  const std::vector<int> all = cohort::Members::Range(0, registry.info().size).ToVector();
  const std::clock_t began = std::clock();
  absl::Status status;
  for (int i = 0; i < groups && status.ok(); ++i) status = registry.NewGroup(all).status();
  const std::clock_t made = std::clock();
  const cohort::Report report = registry.Destroy();
  if (!status.ok() || !report.clean() || !report.forced.ok()) {
    std::fprintf(stderr, "%s\n%s\n", status.ToString().c_str(), report.ToString().c_str());
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  double seconds[] = {1.0 * (made - began) / CLOCKS_PER_SEC,
                      1.0 * (std::clock() - made) / CLOCKS_PER_SEC};
  MPI_Allreduce(MPI_IN_PLACE, seconds, 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (registry.info().rank == 0) {
    std::printf("%5d groups: %.2f s of CPU to make, %.2f s to destroy; %.1f MiB resident after\n",
                groups, seconds[0], seconds[1], ResidentMiB());
  }
  return seconds[0] + seconds[1];
}

int Measure() {
  const auto registry = cohort::Registry::Create(cohort::MpiBootstrap(MPI_COMM_WORLD),
                                                 {.backend = cohort::Backend::kHost});
  if (!registry.ok()) {
    std::fprintf(stderr, "%s\n", registry.status().ToString().c_str());
    return 2;
  }
  constexpr int kRepeats = 5;
  double few = 0;
  for (int i = 0; i < kRepeats; ++i) few += Cycle(**registry, kFew) / kRepeats;
  const double ratio = Cycle(**registry, kMany) / few;
  if ((*registry)->info().rank == 0) std::printf("%.1f times the CPU\n", ratio);
  return ratio <= 15 ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  const int status = Measure();
  MPI_Finalize();
  return status;
}
