load("//tests:defs.bzl", "mpi_binary", "mpi_test")

mpi_binary(
    name = "registry",
    srcs = [
        "cycling_test.cc",
        "dependents_test.cc",
        "failure_test.cc",
        "fixture.cc",
        "fixture.h",
        "mpi_objects_test.cc",
        "pacing_test.cc",
        "registry_test.cc",
    ],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//nvls:budget",
        "//pg:mpi",
        "//tests/sim:control",
        "//topology:domain",
    ],
)

# Name, platform, ranks, suites, and whether the sanitizers run it too.
[
    mpi_test(
        name = name + "_test",
        binary = ":registry",
        filter = suites,
        on = on,
        ranks = ranks,
        tags = ["sanitize"] if sanitize else [],
    )
    for name, on, ranks, suites, sanitize in [
        ("host", "host", 4, "Anywhere.*:Threads.*:*Recovery*/0", True),
        ("host_large", "host", 8, "Large.*", False),
        ("sim", "sim", 4, "Anywhere.*:Threads.*:*Recovery*", True),
        ("sim_nccl", "sim", 4, "OnNccl.*:Simulated*:Replay.*:-*F4_*", True),
        ("sim_large", "sim", 8, "Large.*:*F4_*:Sleep.*:Soak.*", False),
        ("sim_scaling", "sim", 32, "*Scaling*", False),
        ("gpu", "gpu", 4, "Anywhere.*:OnNccl.*:Replay.*:*Recovery*:Threads.Use*", False),
        ("gpu_large", "gpu", 8, "Large.*", False),
    ]
]

mpi_test(
    name = "funneled_test",
    binary = ":registry",
    env = {"COHORT_TEST_MPI_THREADS": "funneled"},
    filter = "Funneled.*:Anywhere.F*:Anywhere.Makes*:Anywhere.Background*",
    on = "host",
    ranks = 4,
)

[
    mpi_test(
        name = "sim_{}_{}_test".format(name, version),
        binary = ":registry",
        env = {"SIM_NCCL_VERSION": version} | ({"NCCL_NO_CACHE": "NCCL_NVLS_ENABLE"} if "2.29" <= version and version < "2.32" else {}),
        filter = suites,
        on = "sim",
        ranks = ranks,
    )
    for name, version, ranks, suites in [
        ("slots", "2.27.7", 8, "Slots.*"),
        ("slots", "2.28.9", 8, "Slots.*"),
        ("slots", "2.29.7", 8, "Slots.*:Sleep.*"),
        ("slots", "2.31.2", 8, "Slots.*:Simulated.F18*:OnNccl.F3*:Simulated.AThread*"),
        ("slots", "2.32.3", 8, "Slots.*"),
        ("bind", "2.29.7", 4, "FailedBind.*"),
        ("bind", "2.32.3", 4, "FailedBind.*"),
    ]
]

cc_test(
    name = "scale_test",
    srcs = ["scale_test.cc"],
    deps = [
        "//pg",
        "//pg/core:communicator",
        "//pg/core:transport",
        "//tests/support:main",
    ],
)

mpi_binary(
    name = "allocation",
    srcs = ["allocation_test.cc"],
    deps = [
        "//gpu:device",
        "//pg:mpi",
    ],
)

mpi_test(
    name = "allocation_test",
    binary = ":allocation",
    on = "sim",
    ranks = 2,
)
