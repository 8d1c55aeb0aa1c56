# What hangs on groups, one kind of resource to a file.

load("//third_party:unity.bzl", "unity_library")

unity_library(
    name = "attachments",
    srcs = glob(["*.cc"]),
    hdrs = ["attachments.h"],
    visibility = ["//pg/registry:__pkg__"],
    deps = [
        "//gpu:staging",
        "//nvls:symmetric",
        "//pg/lifecycle:multicast_budget",
    ],
)
