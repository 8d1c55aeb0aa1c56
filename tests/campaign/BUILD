load("//tests:defs.bzl", "pytest_test")
load("//third_party:unity.bzl", "unity_library")

cc_binary(
    name = "campaign",
    testonly = True,
    deps = [":main"],
)

unity_library(
    name = "main",
    testonly = True,
    srcs = [
        "board.h",
        "main.cc",
        "player.cc",
        "player.h",
        "scenario.cc",
        "scenario.h",
        "trial.cc",
        "trial.h",
    ],
    copts = ["-O0"],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//pg:mpi",
        "//tests/sim:control",
    ],
)

pytest_test(
    name = "campaign_test",
    src = "campaign_test.py",
    data = [
        "driver.py",
        ":campaign",
    ],
    simulator = True,
)
