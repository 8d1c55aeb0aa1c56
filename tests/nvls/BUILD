load("//tests:defs.bzl", "mpi_binary", "mpi_test")

cc_test(
    name = "witness_test",
    size = "small",
    srcs = [
        "growth_test.cc",
        "witness_test.cc",
    ],
    data = [":libodd_driver.so"],
    deps = [
        "//nvls:driver_tap",
        "//nvls:growth",
        "//nvls:mailbox",
        "//nvls:witness",
        "//tests/support:main",
    ],
)

cc_binary(
    name = "libodd_driver.so",
    testonly = True,
    srcs = ["odd_driver.cc"],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
)

mpi_binary(
    name = "multicast",
    srcs = ["multicast_test.cc"],
    deps = [
        "//gpu:library",
        "//gpu:nccl",
        "//nvls:capability",
        "//nvls:driver_tap",
        "//nvls:holdings",
        "//nvls:mailbox",
        "//nvls:symmetric",
        "//nvls:witness",
        "//tests/sim:control",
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
