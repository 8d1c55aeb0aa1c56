load("//tests:defs.bzl", "mpi_test")

cc_binary(
    name = "transport",
    testonly = True,
    srcs = ["transport_test.cc"],
    deps = [
        "//pg/store",
        "//tests/support:main",
    ],
)

# Its ranks are threads.
mpi_test(
    name = "transport_test",
    binary = ":transport",
    on = "host",
    ranks = 0,
    tags = ["sanitize"],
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
