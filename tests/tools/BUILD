load("//tests:defs.bzl", "pytest_test")

cc_test(
    name = "cli_test",
    srcs = ["cli_test.cc"],
    deps = [
        "//tests/support:main",
        "//tools/common",
    ],
)

pytest_test(
    name = "plan_test",
    src = "plan_test.py",
    data = [
        "pipes.py",
        "//tests/topology:layouts.jsonl",
        "//tools:cohort-plan",
    ],
)

pytest_test(
    name = "stress_test",
    src = "stress_test.py",
    data = [
        "pipes.py",
        "stress_report_v1.json",
        ":libleak_shapes.so",
        ":libreversed_ranks.so",
        "//tools:cohort-stress",
        "//tools/stress:launch.sh",
    ],
    simulator = True,
)

cc_test(
    name = "stress_verdict_test",
    srcs = ["stress_verdict_test.cc"],
    deps = [
        "//tests/support:main",
        "//tools/stress:report",
    ],
)

cc_binary(
    name = "libleak_shapes.so",
    testonly = True,
    srcs = ["leak_shapes.cc"],
    linkopts = ["-ldl"],
    linkshared = True,
)

pytest_test(
    name = "launcher_test",
    src = "launcher_test.py",
    data = [
        "//tools:cohort-bench",
        "//tools:cohort-doctor",
        "//tools:cohort-stress",
    ],
)

pytest_test(
    name = "store_job_test",
    src = "store_job_test.py",
    data = [
        "//tools:cohort-doctor",
        "//tools:cohort-stress",
        "@cohort_deps_valkey//:valkey-server",
    ],
    simulator = True,
)

cc_binary(
    name = "libreversed_ranks.so",
    testonly = True,
    srcs = ["reversed_ranks.cc"],
    linkshared = True,
    deps = ["@cohort_deps//:mpi"],
)

pytest_test(
    name = "doctor_test",
    src = "doctor_test.py",
    data = glob(["dumps_v1/*.json"]) + [
        "pipes.py",
        "//tools:cohort-doctor",
        "//tools:cohort-stress",
    ],
    simulator = True,
)

filegroup(
    name = "dumps_v1",
    srcs = glob(["dumps_v1/*.json"]),
    visibility = ["//tests/compatibility:__pkg__"],
)
