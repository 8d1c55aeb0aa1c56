// Makes, uses and destroys a layout's groups three times. Try: mpirun -n 4 quickstart

#include <cohort/mpi.h>

#include <iostream>

namespace {

absl::Status Cycle(cohort::Registry& registry) {
  const int tp = registry.info().size % 2 == 0 ? 2 : 1;
  if (absl::Status made = registry.Initialize({.tp = tp, .cpu_twins = true}); !made.ok())
    return made;

  // Groups work on GPU memory where there are GPUs; a CPU twin always works on host memory.
  const absl::StatusOr<cohort::Group> tensor = registry.Find(cohort::kTensor);
  const absl::StatusOr<cohort::Group> data = registry.Find("dp-cpu");
  if (!tensor.ok()) return tensor.status();
  if (!data.ok()) return data.status();
  int replicas = 1;
  absl::Status status = tensor->Barrier();
  status.Update(data->AllReduce(&replicas, &replicas, 1, cohort::kInt32, cohort::kSum));
  status.Update(data->Synchronize());  // A result counts only if this is OK.

  const cohort::Report report = registry.Destroy();
  if (!report.clean()) status.Update(absl::InternalError(report.ToString()));
  if (status.ok() && registry.info().rank == 0) {
    std::cout << replicas << " replicas on " << cohort::BackendName(registry.info().backend)
              << "; released " << report.Count("group", cohort::Report::kReleased) << " groups\n";
  }
  return status;
}

absl::Status Run() {
  const auto registry = cohort::Registry::Create(cohort::MpiBootstrap(MPI_COMM_WORLD));
  absl::Status status = registry.status();
  for (int cycle = 0; cycle < 3 && status.ok(); ++cycle) status = Cycle(**registry);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status << '\n';
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}
