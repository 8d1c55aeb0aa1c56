load("//third_party:unity.bzl", "unity_library")

genrule(
    name = "embed_pytorch_child",
    srcs = ["pytorch_child.py"],
    outs = ["pytorch_child.cc"],
    cmd = """{
        printf 'namespace cohort::tools {\\nextern const char kPyTorchChild[] = R"python('
        cat $<
        echo ')python";\n}'
    } >$@""",
)

unity_library(
    name = "main",
    srcs = [
        "collectives.cc",
        "lifecycle.cc",
        "main.cc",
        "overlap.cc",
        "pytorch_side.cc",
        "results.cc",
        "results.h",
        "rig.cc",
        "rig.h",
        "sections.h",
        "sides.cc",
        "sides.h",
        "stage.cc",
        "stage.h",
        ":embed_pytorch_child",
    ],
    visibility = ["//tools:__pkg__"],
    deps = [
        "//gpu:device",
        "//gpu:nccl",
        "//gpu:nccl_settings",
        "//pg:mpi",
        "//tools:cli",
        "//tools:mpi_job",
        "//topology:plan",
        "@cohort_deps//:json",
    ],
)
