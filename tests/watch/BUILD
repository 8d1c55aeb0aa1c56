load("//tests:defs.bzl", "pytest_test")

cc_binary(
    name = "groups",
    testonly = True,
    srcs = ["groups.cc"],
    visibility = ["//tests/compatibility:__pkg__"],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "@cohort_deps//:mpi",
    ],
)

pytest_test(
    name = "watch_test",
    src = "watch_test.py",
    data = [
        ":groups",
        "//tools:cohort-watch",
    ],
    simulator = True,
)

pytest_test(
    name = "torch_test",
    src = "torch_test.py",
    data = [
        "torch_groups.py",
        "//tools:cohort-watch",
    ],
    tags = ["gpu"],
)
