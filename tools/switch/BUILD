load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__pkg__",
])

exports_files(["exports.lds"])

cc_library(
    name = "control",
    hdrs = ["control.h"],
)

# For a tool that says whether it ran on the switch.
cc_library(
    name = "names",
    hdrs = ["node.h"],
    visibility = ["//tools/bench:__pkg__"],
)

unity_library(
    name = "node",
    srcs = [
        "faults.cc",
        "pool.cc",
        "process.cc",
        "steering.cc",
    ],
    hdrs = [
        "faults.h",
        "node.h",
        "pool.h",
        "process.h",
        "steering.h",
        "text.h",
    ],
    linkopts = ["-ldl"],
    deps = [":control"],
)

[
    unity_library(
        name = name,
        srcs = srcs,
        deps = [
            ":node",
            "@cohort_deps//:nvidia_headers",
        ],
        alwayslink = True,
    )
    for name, srcs in {
        "cuda": glob(["driver/*"]),
        "cupti": ["cupti.cc"],
        "nvml": ["nvml.cc"],
    }.items()
]

# Empty, and only linked against, to record the names in node.h as dependencies.
[
    cc_binary(
        name = library,
        linkopts = ["-Wl,-soname," + library],
        linkshared = True,
        tags = ["not-installed"],
    )
    for library in [
        "libcohort-switch-real-cuda.so",
        "libcohort-switch-real-nvml.so",
    ]
]

unity_library(
    name = "main",
    srcs = [
        "machine.cc",
        "machine.h",
        "main.cc",
        "stage.cc",
        "stage.h",
        "summary.cc",
        "summary.h",
    ],
    deps = [
        ":node",
        "//base:status",
        "//gpu:driver",
        "//gpu:library",
        "//tools/common",
    ],
)
