# The owners of a registry's calls, groups, slots and teardowns.

load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//pg/attachments:__pkg__",
    "//pg/registry:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "call",
    srcs = ["call.cc"],
    hdrs = ["call.h"],
    deps = [
        "//base:turn",
        "//pg/backend",
        "//pg/coordination:assembly",
    ],
)

cc_library(
    name = "group_table",
    srcs = ["group_table.cc"],
    hdrs = [
        "entries.h",
        "group_table.h",
    ],
    deps = [
        "//base:process",
        "//base:turn",
        "//pg/backend",
        "//pg/coordination:membership",
        "//topology:plan",
    ],
)

unity_library(
    name = "teardown",
    srcs = [
        "drain.cc",
        "releaser.cc",
        "teardown.cc",
    ],
    hdrs = [
        "drain.h",
        "releaser.h",
        "teardown.h",
    ],
    deps = [
        ":call",
        ":group_table",
        "//nvls:slot_holder",
    ],
)

cc_library(
    name = "multicast_budget",
    srcs = ["multicast_budget.cc"],
    hdrs = ["multicast_budget.h"],
    deps = [
        ":teardown",
        "//nvls:capability",
        "//nvls:share",
    ],
)

unity_library(
    name = "communicator_factory",
    srcs = [
        "communicator_factory.cc",
        "recycler.cc",
        "splits.cc",
    ],
    hdrs = [
        "communicator_factory.h",
        "recycler.h",
        "splits.h",
    ],
    deps = [
        ":multicast_budget",
        "//gpu:nccl",
        "//gpu:nccl_settings",
    ],
)

unity_library(
    name = "background",
    srcs = [
        "herald.cc",
        "patrol.cc",
    ],
    hdrs = [
        "herald.h",
        "patrol.h",
    ],
    deps = [
        "//base:deadline",
        "//pg/backend",
    ],
)
