cc_test(
    name = "witness_test",
    size = "small",
    srcs = [
        "growth_test.cc",
        "witness_test.cc",
    ],
    data = [":libodd_driver.so"],
    deps = [
        "//tests/support:main",
        "//witness",
        "//witness:driver_tap",
        "//witness:growth",
    ],
)

cc_binary(
    name = "libodd_driver.so",
    testonly = True,
    srcs = ["odd_driver.cc"],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
)
