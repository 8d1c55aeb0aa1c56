load("//tests:defs.bzl", "mpi_test")

cc_binary(
    name = "c_api",
    testonly = True,
    srcs = ["c_api_test.c"],
    copts = [
        "-std=c11",
        "-pedantic",
    ],
    deps = [
        "//pg:c_api_mpi",
        "//tests/support:mpi_leaks",
    ],
)

[
    mpi_test(
        name = "c_api_{}_test".format(on),
        binary = ":c_api",
        on = on,
        ranks = 2,
        tags = ["asan"],
    )
    for on in [
        "host",
        "sim",
    ]
]
