cc_test(
    name = "transport_test",
    srcs = ["transport_test.cc"],
    tags = ["sanitize"],
    deps = [
        "//pg/store",
        "//tests/support:main",
    ],
)
