load("//tests:defs.bzl", "pytest_test")

filegroup(
    name = "surface",
    srcs = [
        "surface.py",
        "//:python_package",
        "//cohort:public_headers",
        "//pg:public_headers",
        "//topology:config.h",
        "//topology:config_file.h",
        "//topology:members.h",
        "//topology:mesh.h",
        "//topology:version.h",
    ],
)

TOOLS = [
    "//tools:cohort-bench",
    "//tools:cohort-doctor",
    "//tools:cohort-plan",
    "//tools:cohort-switch",
    "//tools:cohort-watch",
]

pytest_test(
    name = "surface_test",
    src = "surface_test.py",
    data = TOOLS + [
        "surface.txt",
        ":surface",
        "//tools:cohort-stress",
    ],
)

pytest_test(
    name = "formats_test",
    src = "formats_test.py",
    data = glob(["v1/*.json"]) + TOOLS + [
        "job.py",
        "//:python_package",
        "//cohort:libcohort.so",
        "//cohort:libcohort_mpi.so",
        "//tests/tools:dumps_v1",
        "//tests/watch:groups",
    ],
    simulator = True,
)
