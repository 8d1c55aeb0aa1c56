package(default_visibility = [
    "//pg:__subpackages__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "budget",
    srcs = ["budget.cc"],
    hdrs = ["budget.h"],
    deps = ["//gpu:nccl_version"],
)

cc_library(
    name = "account",
    srcs = ["account.cc"],
    hdrs = ["account.h"],
    deps = [
        "//base:mutex",
        "//witness:driver_tap",
    ],
)

cc_library(
    name = "holdings",
    srcs = ["holdings.cc"],
    hdrs = ["holdings.h"],
    deps = ["//gpu:device"],
)

cc_library(
    name = "capability",
    srcs = ["capability.cc"],
    hdrs = ["capability.h"],
    deps = [
        ":holdings",
        "//gpu:device",
        "//gpu:nccl_settings",
    ],
)

cc_library(
    name = "descriptor_channel",
    srcs = ["descriptor_channel.cc"],
    hdrs = ["descriptor_channel.h"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//base:clock",
        "//base:status",
    ],
)

cc_library(
    name = "symmetric",
    srcs = ["symmetric.cc"],
    hdrs = ["symmetric.h"],
    deps = [
        ":capability",
        ":descriptor_channel",
        ":holdings",
        "//base:mutex",
        "//gpu:device",
    ],
)

cc_library(
    name = "share",
    srcs = ["share.cc"],
    hdrs = ["share.h"],
    deps = [":budget"],
)

cc_library(
    name = "slot_holder",
    srcs = ["slot_holder.cc"],
    hdrs = ["slot_holder.h"],
    deps = [
        ":account",
        "@cohort_deps//:absl",
    ],
)

cc_library(
    name = "rehearsal",
    srcs = ["rehearsal.cc"],
    hdrs = ["rehearsal.h"],
    deps = [
        ":holdings",
        "//gpu:nccl",
    ],
)
