cc_test(
    name = "base_test",
    srcs = ["base_test.cc"],
    tags = ["sanitize"],
    deps = [
        "//base:deadline",
        "//base:mutex",
        "//base:status",
        "//base:wire",
        "//tests/support:main",
    ],
)

cc_test(
    name = "worker_pool_test",
    srcs = ["worker_pool_test.cc"],
    linkopts = ["-Wl,--wrap=pthread_create"],
    tags = ["sanitize"],
    deps = [
        "//base:worker_pool",
        "//tests/support:main",
    ],
)
