load("//third_party:unity.bzl", "unity_library")

unity_library(
    name = "store",
    srcs = [
        "handshake.cc",
        "handshake.h",
        "inbox.cc",
        "inbox.h",
        "transport.cc",
    ],
    visibility = [
        "//pg:__pkg__",
        "//tests/pg/store:__pkg__",
    ],
    deps = [
        "//gpu:status_macros",
        "//pg:store_header",
        "//pg/core:basics",
        "//pg/core:transport",
    ],
)
