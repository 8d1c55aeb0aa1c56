load("//tests:defs.bzl", "mpi_binary", "mpi_test")

mpi_binary(
    name = "staging",
    srcs = ["staging_test.cc"],
    deps = [
        "//gpu:staging",
        "//tests/sim:control",
        "//witness",
    ],
)

mpi_test(
    name = "staging_sim_test",
    binary = ":staging",
    on = "sim",
    ranks = 1,
    tags = ["sanitize"],
)

mpi_test(
    name = "staging_gpu_test",
    binary = ":staging",
    filter = "-Simulated*",
    on = "gpu",
    ranks = 1,
)
