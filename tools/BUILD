load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//:__pkg__",
    "//examples:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

unity_library(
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

cc_binary(
    name = "cohort-stress",
    deps = ["//tools/stress:main"],
)

cc_binary(
    name = "cohort-watch",
    data = [":libcohort-watch.so"],
    deps = ["//tools/watch:main"],
)

# It is loaded into other people's programs, so it carries its own C++ library, shows only its entry
# points, and stays when NCCL closes it after the last communicator.
cc_binary(
    name = "libcohort-watch.so",
    additional_linker_inputs = ["//tools/watch:exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location //tools/watch:exports.lds)",
        "-Wl,-z,nodelete",
        "-l:libstdc++.a",
    ],
    linkshared = True,
    deps = ["//tools/watch:injected"],
)

cc_binary(
    name = "cohort-plan",
    deps = [":plan_main"],
)

unity_library(
    name = "plan_main",
    srcs = glob(["plan/*"]),
    deps = [
        ":cli",
        "//gpu:nccl_version",
        "//gpu:status_macros",
        "//nvls:budget",
        "//topology:plan",
    ],
)

cc_binary(
    name = "cohort-bench",
    deps = ["//tools/bench:main"],
)

cc_binary(
    name = "cohort-doctor",
    deps = [":doctor_main"],
)

unity_library(
    name = "doctor_main",
    srcs = glob(["doctor/*"]),
    deps = [
        ":cli",
        ":mpi_job",
        "//gpu:device",
        "//gpu:nccl",
        "//gpu:nccl_settings",
        "//nvls:capability",
        "//nvls:witness",
        "//pg:mpi",
        "//topology:plan",
        "@cohort_deps//:json",
    ],
)
