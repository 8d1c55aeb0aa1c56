load("//third_party:unity.bzl", "unity_library")

package(default_visibility = [
    "//cohort:__pkg__",
    "//pg:__pkg__",
])

cc_library(
    name = "handles",
    hdrs = ["handles.h"],
    deps = [
        "//gpu:status_macros",
        "//pg:c_header",
        "//pg:headers",
    ],
)

unity_library(
    name = "c",
    srcs = [
        "callbacks.cc",
        "callbacks.h",
        "group.cc",
        "registry.cc",
        "report.cc",
    ],
    deps = [
        ":handles",
        "//gpu:device",
        "//nvls:growth",
        "//nvls:witness",
        "//pg",
        "//pg:store",
        "//topology:config_file",
        "//topology:layout",
        "//topology:version",
    ],
    alwayslink = True,
)

cc_library(
    name = "mpi",
    srcs = ["mpi.cc"],
    deps = [
        ":handles",
        "//pg:c_mpi_header",
        "//pg:mpi",
    ],
    alwayslink = True,
)
