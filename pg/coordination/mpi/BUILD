package(default_visibility = ["//pg:__subpackages__"])

cc_library(
    name = "status",
    srcs = ["status.cc"],
    hdrs = ["status.h"],
    deps = [
        "//base:status",
        "@cohort_deps//:mpi",
    ],
)

cc_library(
    name = "quarantine",
    srcs = ["quarantine.cc"],
    hdrs = ["quarantine.h"],
    deps = [
        "//base:mutex",
        "@cohort_deps//:mpi",
    ],
)

cc_library(
    name = "transport",
    srcs = ["transport.cc"],
    hdrs = ["transport.h"],
    deps = [
        ":quarantine",
        ":status",
        "//base:deadline",
        "//pg/coordination:transport",
    ],
)
