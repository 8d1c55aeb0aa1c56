load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__pkg__",
])

exports_files(["exports.lds"])

cc_library(
    name = "record",
    hdrs = ["record.h"],
    deps = ["//base:launcher"],
)

cc_library(
    name = "injected",
    srcs = ["injected.cc"],
    deps = [
        ":record",
        "//witness:driver_tap",
    ],
    alwayslink = True,
)

unity_library(
    name = "main",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "injected.cc",
            "record.h",
        ],
    ),
    deps = [
        ":record",
        "//base:status",
        "//tools/common",
        "//witness:growth",
    ],
)
