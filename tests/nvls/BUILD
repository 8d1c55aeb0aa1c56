load("//tests:defs.bzl", "mpi_binary", "mpi_test")

package(default_visibility = ["//tests/switch:__pkg__"])

cc_test(
    name = "descriptor_channel_test",
    size = "small",
    srcs = ["descriptor_channel_test.cc"],
    deps = [
        "//nvls:descriptor_channel",
        "//tests/support:main",
    ],
)

mpi_binary(
    name = "multicast",
    srcs = ["multicast_test.cc"],
    deps = [
        "//gpu:library",
        "//gpu:nccl",
        "//nvls:capability",
        "//nvls:descriptor_channel",
        "//nvls:holdings",
        "//nvls:symmetric",
        "//tests/sim:control",
        "//tests/support:pool",
        "//witness",
        "//witness:driver_tap",
    ],
)

mpi_test(
    name = "multicast_sim_test",
    binary = ":multicast",
    on = "sim",
    ranks = 3,
    tags = ["sanitize"],
)

mpi_test(
    name = "fabric_sim_test",
    binary = ":multicast",
    env = {"SIM_FABRIC": "1"},
    filter = "Symmetric.*",
    on = "sim",
    ranks = 3,
)

mpi_test(
    name = "multicast_gpu_test",
    binary = ":multicast",
    filter = "-Simulated*",
    on = "gpu",
    ranks = 3,
)

mpi_test(
    name = "multicast_switch_test",
    binary = ":multicast",
    filter = "-Simulated*",
    on = "switch",
    ranks = 3,
    switch_flags = "--gate",
)
