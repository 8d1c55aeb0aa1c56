package(default_visibility = [
    "//examples:__subpackages__",
    "//nvls:__subpackages__",
    "//pg:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//witness:__pkg__",
])

cc_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = ["library.h"],
    linkopts = ["-ldl"],
    deps = ["@cohort_deps//:absl"],
)

cc_library(
    name = "driver",
    srcs = ["driver.cc"],
    hdrs = ["driver.h"],
    deps = [
        ":library",
        "//base:status",
        "@cohort_deps//:nvidia_headers",
    ],
)

cc_library(
    name = "nccl",
    srcs = ["nccl.cc"],
    hdrs = ["nccl.h"],
    deps = [
        ":library",
        ":nccl_version",
        "//base:status",
        "@cohort_deps//:nvidia_headers",
    ],
)

cc_library(
    name = "nccl_version",
    hdrs = ["nccl_version.h"],
    deps = ["@cohort_deps//:absl"],
)

cc_library(
    name = "nccl_settings",
    srcs = ["nccl_settings.cc"],
    hdrs = ["nccl_settings.h"],
)

cc_library(
    name = "device",
    srcs = ["device.cc"],
    hdrs = ["device.h"],
    deps = [":driver"],
)

cc_library(
    name = "nvml",
    srcs = ["nvml.cc"],
    hdrs = ["nvml.h"],
    deps = [
        ":device",
        ":library",
        ":nccl_settings",
    ],
)

cc_library(
    name = "staging",
    srcs = ["staging.cc"],
    hdrs = ["staging.h"],
    deps = [
        ":device",
        "//base:mutex",
    ],
)

cc_library(
    name = "capture",
    srcs = ["capture.cc"],
    hdrs = ["capture.h"],
    deps = [
        ":device",
        "//base:mutex",
    ],
)

cc_library(
    name = "nccl_device",
    srcs = ["nccl_device.cc"],
    hdrs = ["nccl_device.h"],
    deps = [
        ":capture",
        ":nccl",
        ":nccl_settings",
    ],
)
