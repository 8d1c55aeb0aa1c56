cc_library(
    name = "mpi",
    srcs = ["bootstrap.cc"],
    visibility = ["//pg:__pkg__"],
    deps = [
        "//pg:mpi_header",
        "//pg/backend/host",
        "//pg/coordination/mpi:transport",
    ],
)
