load("//tests:defs.bzl", "pytest_test")

# The simulator's driver under a name by which driver.cc can depend on it, and an empty library to
# link against for that name.
genrule(
    name = "simulated",
    testonly = True,
    srcs = ["//tests/sim:libcuda.so.1"],
    outs = ["libsimulated-cuda.so"],
    cmd = "cp $< $@",
)

cc_binary(
    name = "libempty.so",
    testonly = True,
    linkopts = ["-Wl,-soname,libsimulated-cuda.so"],
    linkshared = True,
)

cc_binary(
    name = "libcuda.so.1",
    testonly = True,
    srcs = ["driver.cc"],
    additional_linker_inputs = [":libempty.so"],
    linkopts = [
        "-Wl,-soname,libcuda.so.1,-Bsymbolic",
        "-Wl,--push-state,--no-as-needed,$(location :libempty.so),--pop-state",
    ],
    linkshared = True,
)

cc_binary(
    name = "libnvidia-ml.so.1",
    testonly = True,
    srcs = ["nvml.cc"],
    linkshared = True,
)

cc_binary(
    name = "libcaller.so",
    testonly = True,
    srcs = ["caller.cc"],
    linkshared = True,
)

MACHINE = [
    "machine.sh",
    ":libcuda.so.1",
    ":libnvidia-ml.so.1",
    ":simulated",
    "//tools:cohort-switch",
]

[
    pytest_test(
        name = name,
        src = name + ".py",
        data = MACHINE + [
            "harness.py",
            "rank.py",
            ":libcaller.so",
        ],
        simulator = True,
    )
    for name in [
        "command_test",
        "guard_test",
        "node_test",
    ]
]

pytest_test(
    name = "gpu_test",
    src = "gpu_test.py",
    data = [
        "harness.py",
        "rank.py",
        "torch_job.py",
        ":libcaller.so",
        "//tools:cohort-switch",
    ],
    tags = ["switch"],
)

# Cohort's own multicast code and its witness, on the switch, over the simulator. The simulator's
# NCCL cannot run there, since it goes behind the driver's back.
sh_test(
    name = "multicast_test",
    srcs = ["//tests/support:launch.sh"],
    args = [
        "sim 0 tests/switch/machine.sh tests/support/launch.sh switch 3",
        "$(rootpath //tests/nvls:multicast) --gtest_filter=-Simulated*:*Nccl*:*Registration",
    ],
    data = MACHINE + [
        "//tests/nvls:multicast",
        "//tests/sim:libraries",
        "//tests/sim:simulate.sh",
        "//tests/support:runtime",
    ],
    env = {"COHORT_TEST_SWITCH_FLAGS": "--gate"},
    tags = ["sim"],
)
