package(default_visibility = ["//tests:__subpackages__"])

exports_files([
    "nodes.sh",
    "simulate.sh",
])

filegroup(name = "libraries")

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
