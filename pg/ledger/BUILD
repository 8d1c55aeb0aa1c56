# What a registry holds, and how each thing is to be released. It knows no kind of resource.

package(default_visibility = [
    "//pg/attachments:__pkg__",
    "//pg/backend:__subpackages__",
    "//pg/lifecycle:__pkg__",
    "//pg/registry:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "ledger",
    srcs = ["ledger.cc"],
    hdrs = [
        "ledger.h",
        "resource.h",
    ],
    deps = [
        "//base:worker_pool",
        "//pg/coordination:errors",
    ],
)

cc_library(
    name = "report",
    srcs = ["report.cc"],
    deps = [
        "//base:json",
        "//pg:headers",
    ],
)
