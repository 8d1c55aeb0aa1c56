// Lets LeakSanitizer tell Open MPI's leaks from ours. Empty in other builds.
#ifdef __SANITIZE_ADDRESS__

#include <mpi.h>
#include <sanitizer/lsan_interface.h>

// Some of what this call keeps comes from asprintf, whose stack ends in libc and so matches no
// suppression.
extern "C" int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  const __lsan::ScopedDisabler not_ours;
  return PMPI_Init_thread(argc, argv, required, provided);
}

// MPI_Finalize unloads Open MPI's modules, and the suppressions need their names.
extern "C" int dlclose(void* /*library*/) { return 0; }

#endif
