# Test macros: see defs.bzl.
