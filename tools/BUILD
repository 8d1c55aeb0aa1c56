package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "cli",
    srcs = [
        "cli.cc",
        "output.cc",
    ],
    hdrs = [
        "cli.h",
        "layout_flags.h",
        "output.h",
    ],
    deps = [
        "//topology:config",
        "//topology:names",
        "//topology:version",
    ],
)
