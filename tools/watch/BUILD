load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__pkg__",
])

exports_files(["exports.lds"])

cc_library(
    name = "record",
    hdrs = ["record.h"],
)

cc_library(
    name = "injected",
    srcs = ["injected.cc"],
    deps = [
        ":record",
        "//nvls:driver_tap",
    ],
    alwayslink = True,
)

unity_library(
    name = "main",
    srcs = [
        "main.cc",
        "report.cc",
        "report.h",
        "trace.cc",
        "trace.h",
    ],
    deps = [
        ":record",
        "//gpu:status_macros",
        "//nvls:growth",
        "//tools:cli",
    ],
)
