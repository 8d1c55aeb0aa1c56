load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//pg:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//pg:headers"],
)

unity_library(
    name = "basics",
    srcs = [
        "errors.cc",
        "job.cc",
        "operation.cc",
        "wire.cc",
    ],
    hdrs = [
        "errors.h",
        "hot_path.h",
        "job.h",
        "operation.h",
        "wire.h",
    ],
    deps = [
        "//gpu:status_macros",
        "//pg:headers",
    ],
)

unity_library(
    name = "rounds",
    srcs = [
        "ballot.cc",
        "mailbox.cc",
        "meeting.cc",
    ],
    hdrs = [
        "ballot.h",
        "mailbox.h",
        "meeting.h",
    ],
    deps = [
        ":basics",
        ":transport",
    ],
)

unity_library(
    name = "records",
    srcs = [
        "json.h",
        "recorder.cc",
        "report.cc",
    ],
    hdrs = ["recorder.h"],
    deps = [
        ":basics",
        "@cohort_deps//:json",
    ],
)

cc_library(
    name = "ledger",
    srcs = ["ledger.cc"],
    hdrs = ["ledger.h"],
    deps = [":basics"],
)

cc_library(
    name = "communicator",
    srcs = ["communicator.cc"],
    hdrs = ["communicator.h"],
    deps = [
        ":ledger",
        ":records",
    ],
)

unity_library(
    name = "nccl_communicator",
    srcs = [
        "nccl_collectives.cc",
        "nccl_communicator.cc",
    ],
    hdrs = ["nccl_communicator.h"],
    visibility = ["//visibility:private"],
    deps = [
        ":communicator",
        "//gpu:capture",
        "//gpu:nccl",
        "//nvls:capability",
    ],
)

unity_library(
    name = "core",
    srcs = [
        "core.cc",
        "core.h",
        "creation.cc",
        "creation.h",
        "dependents.cc",
        "endings.cc",
        "entries.h",
        "group.cc",
        "groups.cc",
        "layouts.cc",
        "lifecycle.h",
        "memory.cc",
        "pacing.cc",
        "pacing.h",
        "process.cc",
        "process.h",
        "registry.cc",
        "session.cc",
        "session.h",
        "sleep.cc",
        "slots.cc",
        "slots.h",
        "startup.cc",
        "teardown.cc",
        "teardown.h",
        "watchdog.cc",
        "watchdog.h",
    ],
    deps = [
        ":nccl_communicator",
        ":rounds",
        "//gpu:nccl_settings",
        "//gpu:staging",
        "//nvls:budget",
        "//nvls:symmetric",
        "//topology:plan",
        "//topology:version",
    ],
)
