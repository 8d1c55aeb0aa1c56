# Reads config files. The public header is topology/config_file.h.

load("//third_party:unity.bzl", "unity_library")

unity_library(
    name = "config",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//topology:__pkg__"],
    deps = [
        "//topology:config_file_header",
        "//topology:layout",
        "@cohort_deps//:json",
        "@cohort_deps//:yaml",
    ],
)
