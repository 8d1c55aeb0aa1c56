// Makes, uses and destroys a layout's groups three times, through the C API. Against an installed
// Cohort: mpicc quickstart.c $(pkg-config --cflags --libs cohort-mpi) && mpirun -n 4 a.out

#include <cohort/c_api_mpi.h>
#include <stdio.h>

static cohort_error* Cycle(cohort_registry* registry, const cohort_info* info) {
  const char* layout = info->size % 2 == 0 ? "{tp: 2, cpu_twins: true}" : "{cpu_twins: true}";
  cohort_group* tensor = NULL;
  cohort_group* data = NULL;
  cohort_report* report = NULL;
  cohort_report_info outcome = {.struct_size = sizeof(outcome)};
  int replicas = 1;

  cohort_error* error = cohort_initialize(registry, layout, COHORT_HERE);
  if (!error) error = cohort_find(registry, "tp", &tensor);
  if (!error) error = cohort_find(registry, "dp-cpu", &data);
  if (!error) error = cohort_barrier(tensor, NULL);
  if (!error)
    error = cohort_all_reduce(data, &replicas, &replicas, 1, COHORT_INT32, COHORT_SUM, NULL);
  if (!error) error = cohort_synchronize(data, NULL);  // A result counts only after this.
  if (!error) error = cohort_destroy(registry, &report);
  if (!error) error = cohort_report_get_info(report, &outcome);
  if (!error && info->rank == 0) {
    printf("%d replicas on %s; the teardown was %s\n", replicas,
           info->backend == COHORT_BACKEND_NCCL ? "nccl" : "host",
           outcome.clean ? "clean" : "not clean");
  }

  cohort_report_free(report);
  cohort_group_free(data);
  cohort_group_free(tensor);
  return error;
}

int main(int argc, char** argv) {
  int threads = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  cohort_bootstrap* bootstrap = NULL;
  cohort_registry* registry = NULL;
  cohort_info info = {.struct_size = sizeof(info)};

  cohort_error* error = cohort_mpi_bootstrap(MPI_COMM_WORLD, &bootstrap);
  if (!error) error = cohort_registry_create(bootstrap, NULL, &registry);
  if (!error) error = cohort_registry_info(registry, &info);
  for (int cycle = 0; cycle < 3 && !error; ++cycle) error = Cycle(registry, &info);

  const int status = error ? 1 : 0;
  if (error) fprintf(stderr, "%s\n", cohort_error_message(error));
  cohort_error_free(error);
  cohort_registry_free(registry);
  MPI_Finalize();
  return status;
}
