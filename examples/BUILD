package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "quickstart",
    srcs = ["quickstart.cc"],
    deps = ["//cohort:mpi"],
)

cc_binary(
    name = "quickstart-c",
    srcs = ["quickstart.c"],
    deps = ["//cohort:c_api_mpi"],
)

cc_binary(
    name = "transpose",
    srcs = ["transpose.cc"],
    deps = ["//cohort:mpi"],
)

[
    cc_binary(
        name = name.replace("_", "-"),
        srcs = [
            "elastic/{}.cc".format(name),
            "elastic/value.h",
        ],
        deps = [
            "//cohort",
            "//gpu:device",
        ],
    )
    for name in [
        "survivor",
        "weight_sync",
    ]
]

cc_binary(
    name = "moe-trainer",
    srcs = glob(["moe/*"]),
    deps = [
        "//cohort:mpi",
        "//gpu:device",
        "//tools/common",
        "//tools/common:mpi_job",
    ],
)
