# Registry and its handles: the public API, put together from the packages below.

load("//third_party:unity.bzl", "unity_library")

cc_library(
    name = "registry",
    srcs = ["startup.cc"],
    visibility = ["//pg:__pkg__"],
    deps = [
        ":impl",
        "//pg/backend/nccl",
        "//pg/ledger:report",
    ],
)

unity_library(
    name = "impl",
    srcs = glob(
        ["*.cc"],
        exclude = ["startup.cc"],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        "//pg/attachments",
        "//pg/coordination:lookout",
        "//pg/lifecycle:background",
        "//pg/lifecycle:communicator_factory",
        "//topology:version",
    ],
)
