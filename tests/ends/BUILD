load("//tests:defs.bzl", "mpi_binary", "mpi_test", "pytest_test")

cc_library(
    name = "sum",
    testonly = True,
    hdrs = ["sum.h"],
    deps = [
        "//gpu:device",
        "//pg:mpi",
    ],
)

cc_binary(
    name = "ends",
    testonly = True,
    srcs = ["ends.cc"],
    copts = ["-O0"],
    deps = [
        ":sum",
        "//tests/sim:control",
    ],
)

pytest_test(
    name = "ends_test",
    src = "ends_test.py",
    data = [":ends"],
    simulator = True,
)

mpi_binary(
    name = "lost_rank",
    srcs = ["lost_rank_test.cc"],
    deps = [":sum"],
)

[
    mpi_test(
        name = "lost_rank_{}_test".format(on),
        binary = ":lost_rank",
        # On a busy machine, a yield in each poll would eat up the short deadlines.
        env = {"OMPI_MCA_mpi_yield_when_idle": "0"},
        on = on,
        ranks = 3,
    )
    for on in [
        "sim",
        "gpu",
    ]
]
