# Groups in host memory, on MPI communicators.

load("//third_party:unity.bzl", "unity_library")

unity_library(
    name = "host",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//pg/mpi:__pkg__"],
    deps = [
        "//pg/backend",
        "//pg/coordination/mpi:quarantine",
        "//pg/coordination/mpi:status",
    ],
)
