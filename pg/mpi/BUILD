load("//third_party:unity.bzl", "unity_library")

unity_library(
    name = "mpi",
    srcs = [
        "bootstrap.cc",
        "elements.cc",
        "elements.h",
        "host_communicator.cc",
        "host_communicator.h",
        "quarantine.cc",
        "quarantine.h",
    ],
    visibility = ["//pg:__pkg__"],
    deps = [
        "//pg:mpi_header",
        "//pg/core:communicator",
        "//pg/core:transport",
    ],
)
