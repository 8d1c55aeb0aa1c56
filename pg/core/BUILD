package(default_visibility = [
    "//pg:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//pg:headers"],
)

cc_library(
    name = "core",
    deps = [":transport"],
)
