load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "bench_test",
    src = "bench_test.py",
    data = [
        "stand_in_torch.py",
        "//tools:cohort-bench",
    ],
    simulator = True,
)
