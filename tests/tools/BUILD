load("//tests:defs.bzl", "pytest_test")

cc_test(
    name = "cli_test",
    srcs = ["cli_test.cc"],
    deps = [
        "//tests/support:main",
        "//tools:cli",
    ],
)

pytest_test(
    name = "plan_test",
    src = "plan_test.py",
    data = [
        "//tests/topology:layouts.jsonl",
        "//tools:cohort-plan",
    ],
)
