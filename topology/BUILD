load("//third_party:unity.bzl", "unity_library")

package(default_visibility = ["//:__subpackages__"])

exports_files([
    "config.h",
    "config_file.h",
    "members.h",
    "mesh.h",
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

# Implemented by :layout.
cc_library(
    name = "mesh_header",
    hdrs = ["mesh.h"],
    deps = [
        ":config",
        ":members",
    ],
)

unity_library(
    name = "layout",
    srcs = [
        "grid.cc",
        "kinds.cc",
        "layout.cc",
        "megatron.cc",
        "mesh.cc",
        "mesh_rules.cc",
        "options.cc",
        "sizes.cc",
    ],
    hdrs = [
        "grid.h",
        "kinds.h",
        "layout.h",
        "megatron.h",
        "mesh_rules.h",
        "options.h",
        "sizes.h",
    ],
    deps = [
        ":config",
        ":members",
        ":mesh_header",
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

cc_library(
    name = "config_file_header",
    hdrs = ["config_file.h"],
    visibility = ["//topology/config:__pkg__"],
    deps = [
        ":config",
        "@cohort_deps//:absl",
    ],
)

alias(
    name = "config_file",
    actual = "//topology/config",
)
