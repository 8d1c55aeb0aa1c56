load("//third_party:unity.bzl", "unity_library")

unity_library(
    name = "simulation",
    testonly = True,
    srcs = [
        "changes.cc",
        "member.cc",
        "network.cc",
        "program.cc",
        "scenario.cc",
        "simulation.cc",
    ],
    hdrs = [
        "changes.h",
        "member.h",
        "network.h",
        "program.h",
        "scenario.h",
        "simulation.h",
    ],
    deps = [
        "//pg/coordination:assembly",
        "//pg/coordination:lookout",
    ],
)

cc_binary(
    name = "simulate",
    testonly = True,
    srcs = ["main.cc"],
    deps = [":simulation"],
)

[
    cc_test(
        name = name + "_test",
        srcs = [name + "_test.cc"],
        deps = [
            dep,
            "//tests/support:main",
        ],
    )
    for name, dep in {
        "ballot": "//pg/coordination:ballot",
        "membership": "//pg/coordination:membership",
        "rendezvous": ":simulation",
        "simulation": ":simulation",
    }.items()
]
