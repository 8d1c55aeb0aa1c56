load("//third_party:unity.bzl", "unity_library")
load("//tools/common:embed.bzl", "embed")

embed(
    name = "kPyTorchChild",
    src = "pytorch_child.py",
)

unity_library(
    name = "main",
    srcs = glob([
        "*.cc",
        "*.h",
    ]) + [":kPyTorchChild"],
    visibility = ["//tools:__pkg__"],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//gpu:nccl_settings",
        "//pg:mpi",
        "//tools/common",
        "//tools/common:mpi_job",
        "//tools/switch:names",
        "//topology:plan",
    ],
)
