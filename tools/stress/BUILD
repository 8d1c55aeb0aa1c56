load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

exports_files(["launch.sh"])

# What a rank records, the verdict over all ranks, and the reports.
unity_library(
    name = "report",
    srcs = [
        "json.cc",
        "markup.cc",
        "record.cc",
        "settings.cc",
        "text.cc",
        "verdict.cc",
    ],
    hdrs = [
        "record.h",
        "render.h",
        "settings.h",
        "verdict.h",
    ],
    deps = [
        "//pg",
        "//tools/common",
        "//tools/common:any_job",
        "//witness:growth",
    ],
)

unity_library(
    name = "main",
    srcs = [
        "checker.cc",
        "checker.h",
        "cycle.cc",
        "cycle.h",
        "leaks.cc",
        "leaks.h",
        "main.cc",
        "runner.cc",
        "runner.h",
        "spares.cc",
        "supervisor.cc",
        "supervisor.h",
        "workloads.cc",
    ],
    deps = [
        ":report",
        "//gpu:device",
        "//gpu:nccl",
        "//nvls:capability",
        "//pg",
        "//topology:plan",
        "//witness",
    ],
)
