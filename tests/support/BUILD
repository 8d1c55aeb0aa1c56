package(default_visibility = ["//tests:__subpackages__"])

exports_files([
    "launch.sh",
    "pytest.sh",
])

filegroup(
    name = "runtime",
    srcs = ["launch.py"] + glob(
        ["*.supp"],
        allow_empty = True,
    ),
)

cc_library(
    name = "matchers",
    testonly = True,
    hdrs = ["matchers.h"],
    deps = [
        "//base:status",
        "@cohort_deps//:gtest",
    ],
)

cc_library(
    name = "main",
    testonly = True,
    srcs = ["main.cc"],
    deps = [":matchers"],
)

cc_library(
    name = "platform",
    testonly = True,
    srcs = ["platform.cc"],
    hdrs = ["platform.h"],
    deps = ["//gpu:driver"],
)

cc_library(
    name = "mpi_main",
    testonly = True,
    srcs = ["mpi_main.cc"],
    hdrs = ["mpi_main.h"],
    deps = [
        ":matchers",
        ":mpi_leaks",
        ":platform",
        "//gpu:driver",
        "@cohort_deps//:mpi",
    ],
)

cc_library(
    name = "pool",
    testonly = True,
    srcs = ["pool.cc"],
    hdrs = ["pool.h"],
    deps = [
        "//tests/sim:control",
        "//tools/switch:control",
    ],
)

cc_library(
    name = "mpi_leaks",
    testonly = True,
    srcs = ["mpi_leaks.cc"],
    deps = ["@cohort_deps//:mpi"],
    alwayslink = True,
)

cc_binary(
    name = "planted",
    testonly = True,
    srcs = ["planted.cc"],
    deps = [
        ":mpi_leaks",
        "@cohort_deps//:absl",
        "@cohort_deps//:mpi",
    ],
)

[
    sh_test(
        name = "planted_{}_test".format(sanitizer),
        srcs = ["planted_test.sh"],
        args = controls,
        data = [
            "launch.sh",
            ":planted",
            ":runtime",
        ],
        tags = [
            "needs-sanitizer",
            sanitizer,
        ],
    )
    for sanitizer, controls in {
        "asan": [
            "leak=PlantedLeak",
            "use-after-free=heap-use-after-free",
            "overflow=signed.integer.overflow",
        ],
        "tsan": ["race=data.race"],
    }.items()
]
