load("//tests:defs.bzl", "mpi_test")
load("//third_party:unity.bzl", "unity_library")

cc_library(
    name = "backing",
    testonly = True,
    srcs = ["backing.cc"],
    hdrs = ["backing.h"],
    copts = ["-O0"],
    data = ["@cohort_deps_valkey//:valkey-server"],
    deps = [
        "//pg/coordination/store",
        "@cohort_deps_valkey//:hiredis",
    ],
)

unity_library(
    name = "cases",
    testonly = True,
    srcs = [
        "stores_test.cc",
        "transport_test.cc",
    ],
    copts = ["-O0"],
    deps = [
        ":backing",
        "//tests/support:main",
    ],
    alwayslink = True,
)

cc_binary(
    name = "transport",
    testonly = True,
    deps = [":cases"],
)

# Their ranks are threads.
mpi_test(
    name = "transport_test",
    binary = ":transport",
    filter = "StoreTest.*:Address.*:Environment.*",
    on = "host",
    ranks = 0,
    tags = ["sanitize"],
)

[
    mpi_test(
        name = store + "_test",
        binary = ":transport",
        env = {"COHORT_TEST_STORE": store},
        filter = "StoreTest.*:AnyStore.*:{}Store.*".format(store.capitalize()),
        on = "host",
        ranks = 0,
        tags = ["asan"],
    )
    for store in [
        "folder",
        "valkey",
    ]
]

unity_library(
    name = "forked_cases",
    testonly = True,
    srcs = [
        "changes_test.cc",
        "containment_test.cc",
        "forked.h",
        "recovery_test.cc",
        "several_gpus_test.cc",
    ],
    copts = ["-O0"],
    deps = [
        ":backing",
        "//base:json",
        "//gpu:device",
        "//pg:store",
        "//tests/sim:control",
        "//tests/support:main",
        "//tests/support:platform",
        "//tests/support:pool",
        "//witness",
    ],
    alwayslink = True,
)

cc_binary(
    name = "forked",
    testonly = True,
    deps = [":forked_cases"],
)

# They fork their own ranks.
[
    mpi_test(
        name = name,
        binary = ":forked",
        env = {
            "COHORT_TEST_STORE": store,
            # What glibc caches for a thread would count as heap in use.
            "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
        },
        filter = cases,
        on = "sim",
        ranks = 0,
        tags = tags,
    )
    for name, (store, cases, tags) in {
        "changes_test": ("folder", "Losses.*", []),
        "containment_test": (
            "folder",
            "Containment.*:SeveralGpus.*",
            ["tsan"],
        ),
        "joins_test": (
            "folder",
            "Joins.*",
            ["sanitize"],
        ),
        "on_valkey_test": ("valkey", "RecoveryTest.*:Joins.AJob*", []),
        "recovery_test": ("folder", "RecoveryTest.*", []),
    }.items()
]

# The same on real NCCL, in parts that each take about a minute.
[
    mpi_test(
        name = "{}_{}_test".format(name, on),
        binary = ":forked",
        env = {
            "COHORT_TEST_STORE": "folder",
            "NCCL_BUFFSIZE": "262144",
            "NCCL_MAX_CTAS": "2",
            # It would keep sockets for a minute after each death, which reads as growth.
            "NCCL_RAS_ENABLE": "0",
        },
        filter = cases,
        on = on,
        ranks = 0,
    )
    for name, on, cases in [
        ("containment", "gpu", "Containment.*:Joins.AJob*"),
        ("losses", "gpu", "Losses.ASpare*:Losses.RanksThatWait*:Losses.WorkThat*:Losses.ABusy*"),
        ("losses", "switch", "Losses.ASpare*:Losses.RanksThatWait*"),
        ("rejoins", "switch", "Losses.KillsAndRejoins*"),
    ]
]

# For ./run bootstrap-bench.
cc_binary(
    name = "timing",
    testonly = True,
    srcs = ["timing.cc"],
    data = [
        "//tests/sim:libraries",
        "//tests/sim:nodes.sh",
        "//tests/sim:simulate.sh",
        "//tests/support:launch.sh",
    ],
    deps = [
        ":backing",
        "//base:clock",
        "//pg:mpi",
    ],
)
