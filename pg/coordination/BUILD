# How ranks agree, and find out who is lost. docs/internals.md describes the protocol.

package(default_visibility = [
    "//pg:__subpackages__",
    "//tests:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    visibility = [
        "//pg:__subpackages__",
        "//tests:__subpackages__",
        "//tools/common:__pkg__",
    ],
    deps = [
        "//base:clock",
        "//pg:headers",
    ],
)

[
    cc_library(
        name = name,
        srcs = [name + ".cc"],
        hdrs = [name + ".h"],
        deps = deps,
    )
    for name, deps in {
        "assembly": [":membership"],
        "attendance": [":rendezvous"],
        "ballot": [":errors"],
        "errors": [
            ":rank_sets",
            "//base:status",
            "//base:wire",
            "//pg:headers",
        ],
        "lookout": [":mailbox"],
        "mailbox": [
            ":roster",
            ":transport",
        ],
        "membership": [":attendance"],
        "rank_sets": ["//pg:headers"],
        "rendezvous": [
            ":ballot",
            ":roll_call",
        ],
        "roll_call": [":mailbox"],
        "roster": [
            ":errors",
            "//base:deadline",
            "//base:mutex",
        ],
    }.items()
]
