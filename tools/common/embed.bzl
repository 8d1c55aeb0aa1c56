"""Compiles a text file into a tool."""

def embed(name, src):
    """Makes a source file that defines `const char cohort::tools::NAME[]` as the text of `src`."""
    head = "namespace cohort::tools { extern const char %s[] = R\"embedded(" % name
    native.genrule(
        name = name,
        srcs = [src],
        outs = [name + ".cc"],
        cmd = "{ printf %%s '%s'; cat $<; echo ')embedded\"; }'; } >$@" % head,
    )
