# Groups in GPU memory, on NCCL communicators.

load("//third_party:unity.bzl", "unity_library")

cc_library(
    name = "options",
    srcs = ["nccl_options.cc"],
    hdrs = ["nccl_options.h"],
    visibility = ["//tests/pg:__pkg__"],
    deps = [
        "//gpu:nccl",
        "//topology:config",
    ],
)

unity_library(
    name = "nccl",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "nccl_backend.h",
            "nccl_options.*",
        ],
    ),
    hdrs = ["nccl_backend.h"],
    visibility = ["//pg/registry:__pkg__"],
    deps = [
        ":options",
        "//gpu:nccl_device",
        "//gpu:nvml",
        "//nvls:budget",
        "//nvls:capability",
        "//nvls:rehearsal",
        "//nvls:slot_holder",
        "//pg/backend",
        "//pg/coordination:ballot",
    ],
)
