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
    name = "switch_test",
    binary = ":contract",
    on = "switch",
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

mpi_binary(
    name = "nvls",
    srcs = ["nvls_test.cc"],
    deps = [
        ":rig",
        "//tests/support:pool",
    ],
)

[
    mpi_test(
        name = "{}_{}_test".format(name, on),
        binary = ":nvls",
        env = {"NCCL_NVLS_ENABLE": "1"},
        filter = suite + ".*",
        on = on,
        ranks = ranks,
        switch_flags = flags if on == "switch" else "",
    )
    for name, suite, ranks, flags in [
        ("nvls", "NvlsContract", 4, ""),
        ("tuning", "NvlsTuning", 8, "--dry"),
        ("capture", "NvlsCapture", 8, "--skip_kernels"),
    ]
    for on in [
        "sim",
        "switch",
    ]
]

# A node for each rank, as on a GPU that the ranks share over sockets.
sh_test(
    name = "sim_network_test",
    srcs = ["//tests/support:launch.sh"],
    args = ["sim 4 tests/sim/nodes.sh 4 $(rootpath :contract) --gtest_filter=NcclContract.*"],
    data = [
        ":contract",
        "//tests/sim:libraries",
        "//tests/sim:nodes.sh",
        "//tests/sim:simulate.sh",
        "//tests/support:runtime",
    ],
    tags = ["sim"],
)
