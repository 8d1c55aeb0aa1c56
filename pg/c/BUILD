load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//cohort:__pkg__",
    "//pg:__pkg__",
])

cc_library(
    name = "handles",
    hdrs = ["handles.h"],
    deps = [
        "//base:status",
        "//pg:c_header",
        "//pg:headers",
    ],
)

unity_library(
    name = "c",
    srcs = [
        "arguments.cc",
        "arguments.h",
        "callbacks.cc",
        "callbacks.h",
        "changes.cc",
        "group.cc",
        "launch.cc",
        "layout.cc",
        "registry.cc",
        "report.cc",
    ],
    deps = [
        ":handles",
        "//base:json",
        "//base:mutex",
        "//gpu:device",
        "//pg",
        "//pg:store",
        "//topology:config_file",
        "//topology:layout",
        "//topology:version",
        "//witness",
        "//witness:growth",
    ],
    alwayslink = True,
)

cc_library(
    name = "mpi",
    srcs = ["mpi.cc"],
    deps = [
        ":handles",
        "//base:launcher",
        "//pg:c_mpi_header",
        "//pg:mpi",
        "//pg/coordination/mpi:status",
    ],
    alwayslink = True,
)
