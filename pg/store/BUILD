cc_library(
    name = "store",
    visibility = ["//pg:__pkg__"],
)
