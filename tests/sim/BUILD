load("//tests:defs.bzl", "mpi_binary", "mpi_test", "pytest_test")
load("//third_party:unity.bzl", "unity_library")

package(default_visibility = ["//tests:__subpackages__"])

exports_files([
    "nodes.sh",
    "simulate.sh",
])

filegroup(
    name = "libraries",
    srcs = [
        ":libcuda.so.1",
        ":libcupti.so.13",
        ":libnccl.so.2",
        ":libnvidia-ml.so.1",
    ],
)

cc_library(
    name = "headers",
    hdrs = [
        "driver.h",
        "hooks.h",
        "process.h",
        "world.h",
    ],
    visibility = ["//visibility:private"],
    deps = ["@cohort_deps//:nvidia_headers"],
)

[
    (
        unity_library(
            name = name,
            srcs = srcs,
            visibility = ["//visibility:private"],
            deps = [":headers"],
            alwayslink = True,
        ),
        cc_binary(
            name = soname,
            srcs = [] if name == "cuda" else [":libcuda.so.1"],
            linkopts = [
                "-Wl,-soname," + soname,
                "-Wl,-z,nodelete,-Bsymbolic-functions",
                "-ldl",
            ],
            linkshared = True,
            deps = [name],
        ),
    )
    for name, soname, srcs in [
        (
            "cuda",
            "libcuda.so.1",
            [
                "device.cc",
                "memory.cc",
                "process.cc",
                "streams.cc",
                "world.cc",
            ],
        ),
        (
            "cupti",
            "libcupti.so.13",
            ["cupti.cc"],
        ),
        (
            "nvml",
            "libnvidia-ml.so.1",
            ["nvml.cc"],
        ),
        (
            "nccl",
            "libnccl.so.2",
            [
                "channel.cc",
                "channel.h",
                "collectives.cc",
                "communicator.cc",
                "communicator.h",
                "group.cc",
                "library.cc",
                "nvls.cc",
                "nvls.h",
            ],
        ),
    ]
]

cc_library(
    name = "control",
    testonly = True,
    srcs = [
        "control.cc",
        "hooks.h",
    ],
    hdrs = ["control.h"],
    linkopts = ["-ldl"],
    deps = ["@cohort_deps//:nvidia_headers"],
)

mpi_binary(
    name = "model",
    srcs = ["model_test.cc"],
    deps = [
        ":control",
        "//tests/contract:rig",
    ],
)

[
    mpi_test(
        name = "model_{}_test".format(version),
        binary = ":model",
        env = {
            "NCCL_NO_CACHE": "NCCL_NVLS_ENABLE",
            "SIM_NCCL_VERSION": version,
        },
        filter = "Model.*",
        on = "sim",
        ranks = 8,
    )
    for version in [
        "2.27.7",
        "2.28.9",
        "2.29.7",
        "2.31.2",
        "2.32.3",
    ]
]

mpi_test(
    name = "original_bug_test",
    binary = ":model",
    env = {"NCCL_NVLS_ENABLE": "1"},
    filter = "OriginalBug.*",
    on = "sim",
    ranks = 8,
)

sh_test(
    name = "two_nodes_test",
    srcs = ["//tests/support:launch.sh"],
    args = ["sim 4 tests/sim/nodes.sh 2 $(rootpath :model) --gtest_filter=TwoNodes.*"],
    data = [
        "nodes.sh",
        "simulate.sh",
        ":libraries",
        ":model",
        "//tests/support:runtime",
    ],
    env = {
        "NCCL_ALGO": "NVLSTree",
        "NCCL_NVLS_ENABLE": "1",
        "SIM_GPUS": "2",
    },
    tags = ["sim"],
)

pytest_test(
    name = "process_test",
    src = "process_test.py",
    simulator = True,
)
