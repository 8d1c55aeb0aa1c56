# The interfaces that NCCL and MPI implement, in nccl/ and host/.

load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    ":__subpackages__",
    "//pg/attachments:__pkg__",
    "//pg/lifecycle:__pkg__",
    "//pg/registry:__pkg__",
    "//tests:__subpackages__",
])

# One unit, so that a collective's path through it can be inlined.
unity_library(
    name = "backend",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    deps = [
        "//base:hot_path",
        "//base:json",
        "//nvls:account",
        "//pg/coordination:roster",
        "//pg/ledger",
    ],
)
