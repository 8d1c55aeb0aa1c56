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
    name = "moe-trainer",
    srcs = glob(["moe/*"]),
    deps = [
        "//cohort:mpi",
        "//gpu:device",
        "//tools:cli",
        "//tools:mpi_job",
    ],
)
