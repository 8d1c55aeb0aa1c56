cc_library(
    name = "mpi",
    visibility = ["//pg:__pkg__"],
    deps = ["//pg:mpi_header"],
)
