# Counts what a process holds, and judges whether that grows.

load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//nvls:__pkg__",
    "//pg:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

unity_library(
    name = "growth",
    srcs = [
        "growth.cc",
        "resource.cc",
    ],
    hdrs = [
        "growth.h",
        "resource.h",
    ],
)

# Free of Abseil, since cohort-watch injects it into other people's programs.
unity_library(
    name = "driver_tap",
    srcs = [
        "driver_tally.cc",
        "driver_tap.cc",
        "thread_mark.cc",
    ],
    hdrs = [
        "driver_tally.h",
        "driver_tap.h",
        "thread_mark.h",
    ],
    linkopts = ["-ldl"],
    deps = [
        ":growth",
        "@cohort_deps//:nvidia_headers",
    ],
)

unity_library(
    name = "witness",
    srcs = [
        "process_memory.cc",
        "process_memory.h",
        "witness.cc",
    ],
    hdrs = ["witness.h"],
    deps = [
        ":driver_tap",
        ":growth",
        "//gpu:device",
    ],
)
