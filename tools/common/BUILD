# What the tools share.

load("//third_party:unity.bzl", "unity_library")

package(default_visibility = ["//:__subpackages__"])

unity_library(
    name = "common",
    srcs = [
        "cli.cc",
        "command.cc",
        "junit.cc",
        "layout_flags.cc",
        "output.cc",
    ],
    hdrs = [
        "cli.h",
        "command.h",
        "junit.h",
        "layout_flags.h",
        "output.h",
    ],
    deps = [
        "//base:status",
        "//topology:config_file",
        "//topology:version",
        "@cohort_deps_cli11//:cli11",
    ],
)

# A tool's ranks and their messages. It needs no MPI.
unity_library(
    name = "job",
    srcs = [
        "job.cc",
        "mailbox.cc",
    ],
    hdrs = [
        "job.h",
        "mailbox.h",
    ],
    deps = [
        ":common",
        "//base:launcher",
        "//gpu:driver",
        "//pg",
    ],
)

# Starts a job under any launcher, and loads MPI only if that needs it.
unity_library(
    name = "any_job",
    srcs = [
        "any_job.cc",
        "store_job.cc",
        "store_job.h",
    ],
    hdrs = ["any_job.h"],
    # The plugin finds the rest of Cohort in the tool.
    linkopts = [
        "-rdynamic",
        "-ldl",
    ],
    deps = [
        ":job",
        "//base:launcher",
        "//base:mutex",
        "//pg:store",
        "//pg/coordination:transport",
    ],
)

unity_library(
    name = "mpi_job",
    srcs = [
        "mpi_job.cc",
        "mpi_mailbox.cc",
        "mpi_mailbox.h",
        "mpi_plugin.cc",
    ],
    hdrs = ["mpi_job.h"],
    deps = [
        ":job",
        "//base:clock",
        "//base:launcher",
        "//pg:mpi",
        "@cohort_deps//:mpi",
    ],
)
