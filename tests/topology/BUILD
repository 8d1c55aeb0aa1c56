exports_files(["layouts.jsonl"])

cc_test(
    name = "topology_test",
    srcs = ["topology_test.cc"],
    deps = [
        "//nvls:budget",
        "//tests/support:main",
        "//topology:plan",
    ],
)

cc_test(
    name = "config_test",
    srcs = ["config_test.cc"],
    deps = [
        "//tests/support:main",
        "//topology:config_file",
        "//topology:plan",
    ],
)
