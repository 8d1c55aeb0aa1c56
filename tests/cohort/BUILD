load("//tests:defs.bzl", "pytest_test")

pytest_test(
    name = "exports_test",
    src = "exports_test.py",
    data = [
        "//cohort:libcohort_mpi.so",
        "//pg:public_headers",
        "//topology:config_file.h",
        "//topology:members.h",
        "//topology:mesh.h",
    ],
)
