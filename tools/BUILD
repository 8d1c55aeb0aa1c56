load("//cohort:defs.bzl", "shared_library")
load("//third_party:unity.bzl", "unity_library")
load("//tools/common:embed.bzl", "embed")

package(default_visibility = [
    "//:__pkg__",
    "//examples:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_binary(
    name = "cohort-stress",
    data = [":libcohort-tools-mpi.so"],
    deps = ["//tools/stress:main"],
)

# All that cohort-stress and cohort-doctor have of MPI, so that they start where there is none.
shared_library(
    name = "libcohort-tools-mpi.so",
    host = ["//tools/common:any_job"],
    deps = ["//tools/common:mpi_job"],
)

cc_binary(
    name = "cohort-watch",
    data = [":libcohort-watch.so"],
    deps = ["//tools/watch:main"],
)

# It is loaded into other people's programs, so it carries its own C++ library, shows only its entry
# points, and stays when NCCL closes it after the last communicator.
cc_binary(
    name = "libcohort-watch.so",
    additional_linker_inputs = ["//tools/watch:exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location //tools/watch:exports.lds)",
        "-Wl,-z,nodelete",
        "-l:libstdc++.a",
    ],
    linkshared = True,
    deps = ["//tools/watch:injected"],
)

cc_binary(
    name = "cohort-switch",
    data = [
        ":libcohort-switch-cuda.so",
        ":libcohort-switch-cupti.so",
        ":libcohort-switch-nvml.so",
    ],
    deps = ["//tools/switch:main"],
)

# These are loaded into other people's programs too.
[
    cc_binary(
        name = "libcohort-switch-{}.so".format(part),
        additional_linker_inputs = ["//tools/switch:exports.lds"] + real,
        linkopts = [
            "-Wl,--version-script=$(location //tools/switch:exports.lds)",
            "-Wl,-z,nodelete,-Bsymbolic,-soname," + soname,
            "-l:libstdc++.a",
        ] + ["-Wl,--push-state,--no-as-needed,$(location {}),--pop-state".format(name) for name in real],
        linkshared = True,
        deps = ["//tools/switch:" + part],
    )
    for part, soname, real in [
        (
            "cuda",
            "libcuda.so.1",
            ["//tools/switch:libcohort-switch-real-cuda.so"],
        ),
        (
            "cupti",
            "libcohort-switch-cupti.so",
            [],
        ),
        (
            "nvml",
            "libnvidia-ml.so.1",
            ["//tools/switch:libcohort-switch-real-nvml.so"],
        ),
    ]
]

cc_binary(
    name = "cohort-plan",
    deps = [":plan_main"],
)

embed(
    name = "kPlanPage",
    src = "plan/page.html",
)

unity_library(
    name = "plan_main",
    srcs = glob([
        "plan/*.cc",
        "plan/*.h",
    ]) + [":kPlanPage"],
    deps = [
        "//base:status",
        "//gpu:nccl_version",
        "//nvls:budget",
        "//tools/common",
        "//topology:plan",
    ],
)

cc_binary(
    name = "cohort-bench",
    deps = ["//tools/bench:main"],
)

cc_binary(
    name = "cohort-doctor",
    data = [":libcohort-tools-mpi.so"],
    deps = [":doctor_main"],
)

unity_library(
    name = "doctor_main",
    srcs = glob(["doctor/*"]),
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//gpu:nccl_settings",
        "//nvls:capability",
        "//pg",
        "//tools/common:any_job",
        "//topology:plan",
        "//witness",
    ],
)
