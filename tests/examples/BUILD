load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "examples_test",
    src = "examples_test.py",
    data = [
        "//examples:moe-trainer",
        "//examples:quickstart",
        "//examples:quickstart-c",
        "//examples:survivor",
        "//examples:transpose",
        "//examples:weight-sync",
    ],
    simulator = True,
)
