# What users include and link: the same headers from Bazel as from an installed package.

load(":defs.bzl", "shared_library")

package(default_visibility = ["//visibility:public"])

# The prefixes put these headers, and nothing else of the workspace, on the path of <...>.
[
    cc_library(
        name = name,
        hdrs = [name + ".h"],
        include_prefix = "cohort",
        strip_include_prefix = "/cohort",
        deps = deps,
    )
    for name, deps in {
        "c_api": ["//pg:c_api"],
        "c_api_mpi": [
            ":c_api",
            "//pg:c_api_mpi",
        ],
        "cohort": [
            "//pg",
            "//pg:store",
            "//topology:config_file",
            "//topology:version",
        ],
        "mpi": [
            ":cohort",
            "//pg:mpi",
        ],
    }.items()
]

WITH_MPI = [
    ":c_api_mpi",
    ":mpi",
]

shared_library(
    name = "libcohort.so",
    companion = WITH_MPI,
    deps = [
        ":c_api",
        ":cohort",
    ],
)

shared_library(
    name = "libcohort_mpi.so",
    base = ":libcohort.so",
    deps = WITH_MPI,
)

filegroup(
    name = "public_headers",
    srcs = glob(["*.h"]),
    visibility = ["//tests:__subpackages__"],
)
