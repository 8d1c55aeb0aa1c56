load("//tests:defs.bzl", "mpi_binary", "mpi_test")
load("//third_party:unity.bzl", "unity_library")

cc_library(
    name = "fixture",
    testonly = True,
    srcs = ["fixture.cc"],
    hdrs = ["fixture.h"],
    copts = ["-O0"],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//pg:mpi",
        "//tests/sim:control",
        "//tests/support:mpi_main",
    ],
)

mpi_binary(
    name = "registry",
    srcs = [
        "cycling_test.cc",
        "deadline_test.cc",
        "dependents_test.cc",
        "failure_test.cc",
        "framework_test.cc",
        "further_test.cc",
        "host_test.cc",
        "kept_test.cc",
        "mesh_test.cc",
        "mpi_objects.h",
        "mpi_objects_test.cc",
        "pacing_test.cc",
        "registry_test.cc",
        "warm_test.cc",
    ],
    deps = [
        ":fixture",
        "//nvls:budget",
        "//pg/backend/nccl:options",
        "//topology:domain",
    ],
)

# Name, platform, ranks, suites, and which sanitizers run it too.
[
    mpi_test(
        name = name + "_test",
        binary = ":registry",
        filter = suites,
        on = on,
        ranks = ranks,
        tags = sanitizers,
    )
    for name, on, ranks, suites, sanitizers in [
        (
            "host",
            "host",
            4,
            "Anywhere.*:Ordered.*:*Recovery*/0",
            ["asan"],
        ),
        (
            "host_only",
            "host",
            4,
            "Host*:Threads.*",
            ["sanitize"],
        ),
        ("host_large", "host", 8, "Large.*", []),
        (
            "sim",
            "sim",
            4,
            "Anywhere.*:Ordered.*:Threads.*:*Recovery*",
            ["sanitize"],
        ),
        (
            "sim_nccl",
            "sim",
            4,
            "OnNccl.*:Simulated*:Replay.*:-*EveryCreationIsMatched*",
            ["sanitize"],
        ),
        ("sim_large", "sim", 8, "Large.*:*EveryCreationIsMatched*:Sleep.*:Soak.*", []),
        ("sim_scaling", "sim", 32, "*Scaling*", []),
        ("gpu", "gpu", 4, "Anywhere.*:Ordered.*:OnNccl.*:Replay.*:*Recovery*:Threads.Use*", []),
        ("gpu_large", "gpu", 8, "Large.*", []),
    ]
]

mpi_test(
    name = "funneled_test",
    binary = ":registry",
    env = {"COHORT_TEST_MPI_THREADS": "funneled"},
    filter = "Funneled.*:Host.*:Anywhere.AHandleOfAnEarlier*:Anywhere.InitializeStraight*:Anywhere.ACallbackRunsOnce*:Anywhere.RanksThatDisagree*:Anywhere.Makes*:Anywhere.Background*",
    on = "host",
    ranks = 4,
)

[
    mpi_test(
        name = "sim_{}_{}_test".format(name, version),
        binary = ":registry",
        # Small groups never bind their data buffer, unless they must when they are made.
        env = {"SIM_NCCL_VERSION": version} | ({"NCCL_RUNTIME_CONNECT": "0"} if name == "slots" else {}) | ({"NCCL_NO_CACHE": "NCCL_NVLS_ENABLE"} if "2.29" <= version and version < "2.32" else {}),
        filter = suites,
        on = "sim",
        ranks = ranks,
    )
    for name, version, ranks, suites in [
        ("slots", "2.27.7", 8, "Slots.*"),
        ("slots", "2.28.9", 8, "Slots.*"),
        ("slots", "2.29.7", 8, "Slots.*:Sleep.*"),
        ("slots", "2.31.2", 8, "Slots.*:Simulated.SurvivorsShrink*:OnNccl.APeerHasGone*:Simulated.AThread*:*Warm*"),
        ("slots", "2.32.3", 8, "Slots.*"),
        ("bind", "2.29.7", 4, "FailedBind.*"),
        ("bind", "2.32.3", 4, "FailedBind.*"),
    ]
]

mpi_binary(
    name = "multicast",
    srcs = ["multicast_test.cc"],
    deps = [
        ":fixture",
        "//nvls:budget",
        "//tests/support:pool",
    ],
)

[
    mpi_test(
        name = "multicast_sim_{}_test".format(version),
        binary = ":multicast",
        env = {"SIM_NCCL_VERSION": version},
        filter = "Multicast.*:LostSlots.*",
        on = "sim",
        ranks = 8,
        tags = ["asan"] if version == "2.28.9" else [],
    )
    for version in [
        "2.28.9",
        "2.30.7",
        "2.32.3",
    ]
]

# A process apart for those that lose slots, and in parts so that they can run side by side.
[
    mpi_test(
        name = "multicast_switch_{}_test".format(name),
        binary = ":multicast",
        filter = suites,
        on = "switch",
        ranks = 8,
        switch_flags = "--skip_kernels",
    )
    for name, suites in [
        ("buffers", "Multicast.A*"),
        ("endings", "Multicast.*:-Multicast.A*"),
        ("losses", "LostSlots.*"),
    ]
]

[
    mpi_test(
        name = "{}_{}_test".format(name, on),
        binary = ":multicast",
        env = env,
        filter = "Alone." + case,
        on = on,
        ranks = 4,
        switch_flags = "--skip_kernels" if on == "switch" else "",
    )
    for name, on, case, env in [
        (
            "hidden_bind",
            "sim",
            "OneRanksHidden*",
            {"NCCL_RUNTIME_CONNECT": "0"},
        ),
        (
            "hidden_bind",
            "switch",
            "OneRanksHidden*",
            {"NCCL_RUNTIME_CONNECT": "0"},
        ),
        (
            "barrier_bind",
            "sim",
            "ABarrierWhose*",
            {"NCCL_ALGO": "NVLS"},
        ),
        ("window_abort_2.28.9", "sim", "AWindowsKernel*", {}),
        (
            "window_abort_2.29.7",
            "sim",
            "AWindowsKernel*",
            {"SIM_NCCL_VERSION": "2.29.7"},
        ),
        (
            "net_plugin",
            "sim",
            "TheNetworkPlugin*",
            {"NCCL_NET_PLUGIN": "ofi"},
        ),
    ]
]

sh_test(
    name = "rack_sim_test",
    srcs = ["//tests/support:launch.sh"],
    args = ["sim 8 tests/sim/nodes.sh 2 $(rootpath :multicast) --gtest_filter=Alone.ARack*"],
    data = [
        ":multicast",
        "//tests/sim:libraries",
        "//tests/sim:nodes.sh",
        "//tests/sim:simulate.sh",
        "//tests/support:runtime",
    ],
    env = {
        "SIM_CLIQUE": "7",
        "SIM_GPUS": "4",
    },
    tags = ["sim"],
)

cc_library(
    name = "in_memory",
    testonly = True,
    srcs = ["in_memory.cc"],
    hdrs = ["in_memory.h"],
    copts = ["-O0"],
    deps = [
        "//nvls:capability",
        "//pg",
        "//pg/backend",
        "//pg/coordination:transport",
        "//tests/support:main",
    ],
)

[
    cc_test(
        name = name,
        srcs = [name + ".cc"],
        deps = [":in_memory"],
    )
    for name in [
        "linear_test",
        "scale_test",
    ]
]

unity_library(
    name = "parts_cases",
    testonly = True,
    srcs = [
        "budget_test.cc",
        "ledger_test.cc",
        "parts.h",
        "teardown_test.cc",
    ],
    copts = ["-O0"],
    deps = [
        ":in_memory",
        "//pg/lifecycle:communicator_factory",
    ],
    alwayslink = True,
)

cc_test(
    name = "parts_test",
    deps = [":parts_cases"],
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

cc_binary(
    name = "many_groups",
    testonly = True,
    srcs = ["many_groups.cc"],
    deps = ["//pg:mpi"],
)
