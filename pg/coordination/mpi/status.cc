#include "pg/coordination/mpi/status.h"

#include <algorithm>
#include <string>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace cohort::internal {

absl::Status CheckMpi(int result, const char* function) {
  if (result == MPI_SUCCESS) return absl::OkStatus();
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(result, text, &length);
  return absl::InternalError(absl::StrCat(function, " failed with ", text));
}

absl::Status SameMpi() {
  static const absl::NoDestructor<absl::Status> verdict([] {
    // The other MPI's limit may be the higher.
    std::string version(std::max(MPI_MAX_LIBRARY_VERSION_STRING, 1 << 16), '\0');
    int length = 0;
    MPI_Get_library_version(version.data(), &length);
    version.resize(version.find_first_of(std::string_view(",\n\0", 3)));
#ifdef OPEN_MPI
    const char* const built_for = "Open MPI";
    const bool other = absl::StrContains(version, "PICH") || absl::StrContains(version, "Intel");
#else
    const char* const built_for = "MPICH";
    const bool other = absl::StrContains(version, "Open MPI");
#endif
    if (!other) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat(
        "this Cohort was built for ", built_for, ", but the program runs on ", version,
        "; build Cohort with COHORT_MPI set to that MPI's prefix, or use a store bootstrap"));
  }());
  return *verdict;
}

absl::Status MpiRunning() {
  COHORT_RETURN_IF_ERROR(SameMpi());
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (initialized != 0 && finalized == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      finalized != 0 ? "MPI has been finalized; destroy the registry before MPI_Finalize"
                     : "MPI is not initialized; call MPI_Init_thread first");
}

}  // namespace cohort::internal
