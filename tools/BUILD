package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "cli",
    srcs = [
        "cli.cc",
        "layout_flags.cc",
        "output.cc",
    ],
    hdrs = [
        "cli.h",
        "layout_flags.h",
        "output.h",
    ],
    deps = [
        "//topology:config_file",
        "//topology:names",
        "//topology:version",
    ],
)

cc_library(
    name = "mpi_job",
    srcs = ["mpi_job.cc"],
    hdrs = ["mpi_job.h"],
    deps = [
        ":cli",
        "//gpu:driver",
        "@cohort_deps//:mpi",
    ],
)
