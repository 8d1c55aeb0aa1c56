"""Macros for tests that need several ranks, the simulator, a GPU or a command line."""

load("//third_party:unity.bzl", "unity_library")

_LAUNCH = "//tests/support:launch.sh"
_SIMULATOR = ["//tests/sim:libraries", "//tests/sim:simulate.sh"]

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

def mpi_test(name, binary, ranks, on, filter = "*", env = {}, tags = [], timeout = "moderate"):
    """Runs an mpi_binary under mpirun.

    Args:
      name: the test's name.
      binary: the mpi_binary.
      ranks: how many ranks to start.
      on: "host" hides any GPU, "sim" loads the simulator, "gpu" uses real NCCL or skips.
      filter: the GoogleTest filter.
      env: further environment variables.
      tags: add "sanitize" to have CI run it under the sanitizers too, or "asan" or "tsan" for one.
      timeout: Bazel's timeout class.
    """
    native.sh_test(
        name = name,
        srcs = [_LAUNCH],
        args = [on, str(ranks), "$(rootpath {})".format(binary), "--gtest_filter=" + filter],
        data = [binary, "//tests/support:runtime"] + (_SIMULATOR if on == "sim" else []),
        env = env,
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
