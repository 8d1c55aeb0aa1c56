"""Links Cohort's libraries into shared ones that export nothing but the public API."""

load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")

_ContentsInfo = provider("What a shared library holds.", fields = ["owners", "file"])

def _linker_inputs(targets):
    return depset(transitive = [target[CcInfo].linking_context.linker_inputs for target in targets]).to_list()

def _objects(inputs, without):
    return [
        file
        for input in inputs
        if input.owner not in without
        for library in input.libraries
        for file in library.pic_objects or []
    ]

def _impl(ctx):
    toolchain = find_cpp_toolchain(ctx)
    inputs = _linker_inputs(ctx.attr.deps)
    owners = {input.owner: None for input in inputs}
    base = [ctx.attr.base[_ContentsInfo].file] if ctx.attr.base else []
    hosted = {input.owner: None for input in _linker_inputs(ctx.attr.host)}
    objects = _objects(inputs, ctx.attr.base[_ContentsInfo].owners if base else hosted)
    companion = _objects(_linker_inputs(ctx.attr.companion), owners)

    script = ctx.actions.declare_file(ctx.label.name + ".map")
    arguments = ctx.actions.args().add(toolchain.nm_executable).add(script)
    ctx.actions.run(
        executable = ctx.file._exports,
        arguments = [arguments.add_all(objects).add("--").add_all(companion)],
        inputs = objects + companion,
        outputs = [script],
        mnemonic = "CohortExports",
        use_default_shell_env = True,
    )

    name = ctx.label.name
    flags = [file.path for file in base] + [flag for input in inputs for flag in input.user_link_flags]
    library = cc_common.link(
        name = name.removeprefix("lib").removesuffix(".so"),
        actions = ctx.actions,
        cc_toolchain = toolchain,
        feature_configuration = cc_common.configure_features(
            ctx = ctx,
            cc_toolchain = toolchain,
            requested_features = ctx.features,
            unsupported_features = ctx.disabled_features,
        ),
        compilation_outputs = cc_common.create_compilation_outputs(pic_objects = depset(objects)),
        output_type = "dynamic_library",
        additional_inputs = [script] + base,
        user_link_flags = flags + ctx.fragments.cpp.linkopts + [
            "-Wl,--version-script=" + script.path,
            "-Wl,-soname," + name,
            "-Wl,-rpath,$ORIGIN",
            # A thread that was left inside a stuck call may outlive a dlclose.
            "-Wl,-z,nodelete",
        ] + ([] if hosted else ["-Wl,-z,defs"]),
    ).library_to_link
    file = library.resolved_symlink_dynamic_library or library.dynamic_library
    return [
        DefaultInfo(files = depset([file]), runfiles = ctx.runfiles([file] + base)),
        _ContentsInfo(owners = owners, file = file),
    ]

shared_library = rule(
    _impl,
    doc = "A shared library, named like libNAME.so, that holds all of its deps.",
    attrs = {
        "base": attr.label(doc = "A library to link against; what it holds is left out.", providers = [_ContentsInfo]),
        "companion": attr.label_list(doc = "The deps of the library whose base this is.", providers = [CcInfo]),
        "deps": attr.label_list(providers = [CcInfo]),
        "host": attr.label_list(doc = "For a plugin: what the program that loads it holds and exports, which is left out.", providers = [CcInfo]),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_exports": attr.label(default = ":exports.sh", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
