package(default_visibility = ["//tests:__subpackages__"])

exports_files([
    "launch.sh",
    "pytest.sh",
])

filegroup(
    name = "runtime",
    srcs = ["launch.py"] + glob(
        ["*.supp"],
        allow_empty = True,
    ),
)

cc_library(
    name = "matchers",
    testonly = True,
    hdrs = ["matchers.h"],
    deps = [
        "//gpu:status_macros",
        "@cohort_deps//:gtest",
    ],
)

cc_library(
    name = "main",
    testonly = True,
    srcs = ["main.cc"],
    deps = [":matchers"],
)

cc_library(
    name = "mpi_main",
    testonly = True,
    srcs = ["mpi_main.cc"],
    hdrs = ["mpi_main.h"],
    deps = [
        ":matchers",
        "//gpu:driver",
        "@cohort_deps//:mpi",
    ],
)
