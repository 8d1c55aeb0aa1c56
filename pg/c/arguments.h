// The C API's arguments in C++'s terms, and the frames of the calls on a registry.
#pragma once

#include <vector>

#include "pg/c/handles.h"

namespace cohort::internal {

// These three take NULL for the defaults.
absl::StatusOr<Options> ToOptions(const cohort_options* given);
absl::StatusOr<GroupSpec> ToSpec(const cohort_group_spec* given);
absl::StatusOr<LayoutConfig> ToLayout(const char* layout);
absl::StatusOr<Members> ToMembers(const int* ranks, size_t count);
absl::StatusOr<std::vector<Group>> ToGroups(cohort_group* const* groups, size_t count);

cohort_error* On(const cohort_registry* registry, absl::FunctionRef<absl::Status(Registry&)> body);
// The place for the group is checked before anything is made.
cohort_error* ForGroup(const cohort_registry* registry, cohort_group** group,
                       absl::FunctionRef<absl::StatusOr<Group>(Registry&)> make);
cohort_error* ForReport(const cohort_registry* registry, cohort_report** report,
                        absl::FunctionRef<absl::StatusOr<Report>(Registry&)> make);

}  // namespace cohort::internal
