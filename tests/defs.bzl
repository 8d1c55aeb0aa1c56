"""Macros for tests that need several ranks, the simulator, a GPU, the switch or a command line."""

load("//third_party:unity.bzl", "unity_library")

_LAUNCH = "//tests/support:launch.sh"
_SIMULATOR = ["//tests/sim:libraries", "//tests/sim:simulate.sh"]
_PLATFORM_FILES = {"sim": _SIMULATOR, "switch": ["//tools:cohort-switch"]}

def mpi_binary(name, srcs, deps = []):
    """A GoogleTest program that every rank runs, for mpi_test. Its sources are compiled as one unit."""
    unity_library(
        name = name + "_cases",
        testonly = True,
        srcs = srcs,
        copts = ["-O0"],
        deps = deps + ["//tests/support:mpi_main"],
        alwayslink = True,
    )
    native.cc_binary(name = name, testonly = True, deps = [name + "_cases"])

def mpi_test(name, binary, ranks, on, filter = "*", env = {}, switch_flags = "", tags = [], timeout = "moderate"):
    """Runs an mpi_binary under mpirun.

    Args:
      name: the test's name.
      binary: the mpi_binary.
      ranks: how many ranks to start.
      on: "host" hides any GPU, "sim" loads the simulator, "gpu" uses real NCCL or skips, and "switch"
        uses real NCCL under cohort-switch or skips.
      filter: the GoogleTest filter.
      env: further environment variables.
      switch_flags: for cohort-switch, such as "--skip_kernels --slots=4".
      tags: add "sanitize" to have CI run it under the sanitizers too, or "asan" or "tsan" for one.
      timeout: Bazel's timeout class.
    """
    native.sh_test(
        name = name,
        srcs = [_LAUNCH],
        args = [on, str(ranks), "$(rootpath {})".format(binary), "--gtest_filter=" + filter],
        data = [binary, "//tests/support:runtime"] + _PLATFORM_FILES.get(on, []),
        env = env | ({"COHORT_TEST_SWITCH_FLAGS": switch_flags} if switch_flags else {}),
        tags = tags + [on],
        timeout = timeout,
    )

def pytest_test(name, src, data = [], simulator = False, tags = [], timeout = "moderate"):
    """Runs a pytest file from the runfiles root, where it can import tests.support.launch."""
    native.sh_test(
        name = name,
        srcs = ["//tests/support:pytest.sh"],
        args = ["$(rootpath {})".format(src)],
        data = [src, _LAUNCH, "//tests/support:runtime"] + data + (_SIMULATOR if simulator else []),
        tags = tags,
        timeout = timeout,
    )
