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
    cc_binary(
        name = name,
        srcs = srcs,
        linkopts = [
            "-Wl,-soname," + name,
            "-Wl,-z,nodelete,-Bsymbolic-functions",
            "-ldl",
        ],
        linkshared = True,
        deps = [":headers"],
    )
    for name, srcs in {
        "libcuda.so.1": [
            "device.cc",
            "memory.cc",
            "process.cc",
            "streams.cc",
            "world.cc",
        ],
        "libcupti.so.13": [
            "cupti.cc",
            ":libcuda.so.1",
        ],
        "libnccl.so.2": [
            "channel.cc",
            "channel.h",
            "collectives.cc",
            "communicator.cc",
            "communicator.h",
            "group.cc",
            "library.cc",
            "nvls.cc",
            "nvls.h",
            ":libcuda.so.1",
        ],
    }.items()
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
