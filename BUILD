exports_files([
    "LICENSE",
    "README.md",
])

filegroup(
    name = "python_package",
    srcs = glob(["python/cohort/**/*.py"]),
    visibility = ["//tests:__subpackages__"],
)
