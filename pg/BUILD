# The public API. docs/architecture.md lists the packages that implement it.

cc_library(
    name = "headers",
    hdrs = [
        "attachment.h",
        "bootstrap.h",
        "group.h",
        "options.h",
        "registry.h",
        "report.h",
        "types.h",
    ],
    visibility = ["//pg:__subpackages__"],
    deps = [
        "//topology:config",
        "//topology:members",
        "//topology:mesh_header",
        "@cohort_deps//:absl",
    ],
)

cc_library(
    name = "pg",
    visibility = ["//visibility:public"],
    deps = [
        ":headers",
        "//pg/registry",
    ],
)

cc_library(
    name = "mpi_header",
    hdrs = ["mpi.h"],
    visibility = ["//pg:__subpackages__"],
    deps = [
        ":headers",
        "@cohort_deps//:mpi",
    ],
)

cc_library(
    name = "mpi",
    visibility = ["//visibility:public"],
    deps = [
        ":mpi_header",
        ":pg",
        "//pg/mpi",
    ],
)

cc_library(
    name = "store_header",
    hdrs = ["store.h"],
    visibility = ["//pg:__subpackages__"],
    deps = [":headers"],
)

cc_library(
    name = "store",
    visibility = ["//visibility:public"],
    deps = [
        ":pg",
        ":store_header",
        "//pg/coordination/store",
    ],
)

cc_library(
    name = "c_header",
    hdrs = ["c_api.h"],
    visibility = ["//pg:__subpackages__"],
)

cc_library(
    name = "c_api",
    visibility = ["//visibility:public"],
    deps = [
        ":c_header",
        "//pg/c",
    ],
)

cc_library(
    name = "c_mpi_header",
    hdrs = ["c_api_mpi.h"],
    visibility = ["//pg:__subpackages__"],
    deps = [
        ":c_header",
        "@cohort_deps//:mpi",
    ],
)

cc_library(
    name = "c_api_mpi",
    visibility = ["//visibility:public"],
    deps = [
        ":c_api",
        ":c_mpi_header",
        "//pg/c:mpi",
    ],
)

filegroup(
    name = "public_headers",
    srcs = glob(["*.h"]),
    visibility = ["//tests:__subpackages__"],
)
