load("//tests:defs.bzl", "mpi_test")

cc_test(
    name = "transport_test",
    srcs = ["transport_test.cc"],
    tags = ["sanitize"],
    deps = [
        "//pg/store",
        "//tests/support:main",
    ],
)

cc_binary(
    name = "recovery",
    testonly = True,
    srcs = ["recovery_test.cc"],
    deps = [
        "//gpu:device",
        "//pg:store",
        "//tests/sim:control",
        "//tests/support:main",
    ],
)

# It forks its own ranks.
mpi_test(
    name = "recovery_test",
    binary = ":recovery",
    on = "sim",
    ranks = 0,
)
