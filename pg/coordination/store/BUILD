load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//pg:__pkg__",
    "//tests/pg:__subpackages__",
])

cc_library(
    name = "inbox",
    srcs = ["inbox.cc"],
    hdrs = ["inbox.h"],
    deps = [
        "//base:status",
        "//pg:store_header",
        "//pg/coordination:transport",
    ],
)

cc_library(
    name = "handshake",
    srcs = ["handshake.cc"],
    hdrs = ["handshake.h"],
    deps = [
        ":inbox",
        "//base:deadline",
        "//pg/coordination:errors",
    ],
)

unity_library(
    name = "store",
    srcs = [
        "address.cc",
        "door.cc",
        "door.h",
        "environment.cc",
        "folder_store.cc",
        "stores.h",
        "transport.cc",
        "valkey_store.cc",
    ],
    deps = [
        ":handshake",
        "//base:launcher",
        "//base:process",
        "//base:wire",
        "//base:worker_pool",
        "@cohort_deps_valkey//:hiredis",
        "@cohort_deps_valkey//:sodium",
    ],
)
