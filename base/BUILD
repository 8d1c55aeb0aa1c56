# What every layer may use. It depends on nothing else of Cohort's.

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "status",
    srcs = ["status.cc"],
    hdrs = ["status.h"],
    deps = ["@cohort_deps//:absl"],
)

cc_library(
    name = "clock",
    srcs = ["clock.cc"],
    hdrs = ["clock.h"],
    deps = ["@cohort_deps//:absl"],
)

cc_library(
    name = "deadline",
    srcs = ["deadline.cc"],
    hdrs = ["deadline.h"],
    deps = [":clock"],
)

cc_library(
    name = "mutex",
    srcs = ["mutex.cc"],
    hdrs = ["mutex.h"],
    deps = [":clock"],
)

cc_library(
    name = "worker_pool",
    srcs = ["worker_pool.cc"],
    hdrs = ["worker_pool.h"],
    deps = [
        ":deadline",
        ":mutex",
        ":status",
    ],
)

cc_library(
    name = "wire",
    srcs = ["wire.cc"],
    hdrs = ["wire.h"],
    deps = ["@cohort_deps//:absl"],
)

cc_library(
    name = "turn",
    srcs = ["turn.cc"],
    hdrs = ["turn.h"],
    deps = [":mutex"],
)

cc_library(
    name = "process",
    srcs = ["process.cc"],
    hdrs = ["process.h"],
    deps = [":mutex"],
)

cc_library(
    name = "hot_path",
    hdrs = ["hot_path.h"],
)

cc_library(
    name = "json",
    hdrs = ["json.h"],
    deps = ["@cohort_deps//:json"],
)

cc_library(
    name = "launcher",
    hdrs = ["launcher.h"],
)
