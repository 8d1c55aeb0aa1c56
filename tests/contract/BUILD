load("//tests:defs.bzl", "mpi_binary", "mpi_test")

cc_library(
    name = "rig",
    testonly = True,
    hdrs = ["rig.h"],
    visibility = ["//tests/sim:__pkg__"],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//tests/support:mpi_main",
    ],
)

mpi_binary(
    name = "contract",
    srcs = [
        "driver_test.cc",
        "nccl_test.cc",
    ],
    deps = [":rig"],
)

mpi_test(
    name = "gpu_test",
    binary = ":contract",
    on = "gpu",
    ranks = 4,
)

mpi_test(
    name = "sim_test",
    binary = ":contract",
    on = "sim",
    ranks = 4,
)

[
    mpi_test(
        name = "sim_{}_test".format(version),
        binary = ":contract",
        env = {"SIM_NCCL_VERSION": version},
        filter = "NcclContract.*",
        on = "sim",
        ranks = 4,
    )
    for version in [
        "2.27.3",
        "2.29.7",
        "2.32.3",
    ]
]
