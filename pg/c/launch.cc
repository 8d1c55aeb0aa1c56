// The bootstraps that need no callback.

#include "pg/c/handles.h"
#include "pg/store.h"

using namespace cohort::internal;  // NOLINT(google-build-using-namespace)

cohort_error* cohort_store_bootstrap_at(const char* address, int rank, int size, const char* prefix,
                                        cohort_bootstrap** bootstrap) {
  return Guard([&] {
    COHORT_REQUIRE(bootstrap);
    COHORT_ASSIGN_OR_RETURN(auto store, cohort::OpenStore(Text(address)));
    *bootstrap = new cohort_bootstrap{
        cohort::StoreBootstrap(std::move(store), rank, size, Text(prefix, "cohort"))};
    return absl::OkStatus();
  });
}

cohort_error* cohort_join_bootstrap_at(const char* address, const char* prefix,
                                       cohort_bootstrap** bootstrap) {
  return Guard([&] {
    COHORT_REQUIRE(bootstrap);
    COHORT_ASSIGN_OR_RETURN(auto store, cohort::OpenStore(Text(address)));
    *bootstrap =
        new cohort_bootstrap{cohort::JoinBootstrap(std::move(store), Text(prefix, "cohort"))};
    return absl::OkStatus();
  });
}

cohort_error* cohort_environment_bootstrap(const char* name, cohort_launch* launch,
                                           cohort_bootstrap** bootstrap) {
  return Guard([&] {
    COHORT_REQUIRE(bootstrap);
    COHORT_ASSIGN_OR_RETURN(cohort::Launch found,
                            cohort::EnvironmentBootstrap(Text(name, "registry")));
    if (launch != nullptr) {
      const cohort_launch place = {.struct_size = 0,
                                   .rank = found.rank,
                                   .size = found.size,
                                   .local_rank = found.local_rank,
                                   .reserved = 0};
      COHORT_RETURN_IF_ERROR(WriteStruct(place, launch, "cohort_launch"));
    }
    *bootstrap = new cohort_bootstrap{std::move(found.bootstrap)};
    return absl::OkStatus();
  });
}
