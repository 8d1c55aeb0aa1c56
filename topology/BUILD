load("//third_party:unity.bzl", "unity_library")

package(default_visibility = ["//:__subpackages__"])

exports_files([
    "config.h",
    "config_file.h",
    "members.h",
    "version.h",
])

cc_library(
    name = "version",
    hdrs = ["version.h"],
)

cc_library(
    name = "config",
    hdrs = ["config.h"],
)

cc_library(
    name = "members",
    srcs = ["members.cc"],
    hdrs = [
        "members.h",
        "members_math.h",
    ],
    deps = ["@cohort_deps//:absl"],
)

cc_library(
    name = "names",
    srcs = ["names.cc"],
    hdrs = ["names.h"],
    deps = ["@cohort_deps//:absl"],
)

unity_library(
    name = "layout",
    srcs = [
        "grid.cc",
        "kinds.cc",
        "layout.cc",
        "options.cc",
    ],
    hdrs = [
        "grid.h",
        "kinds.h",
        "layout.h",
        "options.h",
    ],
    deps = [
        ":config",
        ":members",
        ":names",
    ],
)

cc_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = [
        "domain.h",
        "plan.h",
    ],
    deps = [":layout"],
)

alias(
    name = "domain",
    actual = ":plan",
)

unity_library(
    name = "config_file",
    srcs = [
        "config_file.cc",
        "document.cc",
        "settings.cc",
        "text_input.cc",
    ],
    hdrs = [
        "config_file.h",
        "document.h",
        "settings.h",
    ],
    deps = [
        ":layout",
        "@cohort_deps//:json",
        "@cohort_deps//:yaml",
    ],
)
