load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//pg:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "budget",
    srcs = ["budget.cc"],
    hdrs = ["budget.h"],
    deps = ["@cohort_deps//:absl"],
)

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
    ],
    hdrs = [
        "driver_tally.h",
        "driver_tap.h",
    ],
    linkopts = ["-ldl"],
    deps = [
        ":growth",
        "@cohort_deps//:nvidia_headers",
    ],
)

cc_library(
    name = "witness",
    srcs = ["witness.cc"],
    hdrs = ["witness.h"],
    deps = [
        ":driver_tap",
        ":growth",
        "//gpu:device",
    ],
)

cc_library(
    name = "holdings",
    srcs = ["holdings.cc"],
    hdrs = ["holdings.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//gpu:device"],
)

cc_library(
    name = "capability",
    srcs = ["capability.cc"],
    hdrs = ["capability.h"],
    deps = [
        ":holdings",
        "//gpu:device",
        "//gpu:nccl_settings",
    ],
)

cc_library(
    name = "mailbox",
    srcs = ["mailbox.cc"],
    hdrs = ["mailbox.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//gpu:status_macros"],
)

cc_library(
    name = "symmetric",
    srcs = ["symmetric.cc"],
    hdrs = ["symmetric.h"],
    deps = [
        ":capability",
        ":holdings",
        ":mailbox",
        "//gpu:device",
    ],
)
