"""Runs the tools as a user would, for tests of their command lines."""

import os
import subprocess


def command(on, ranks, *arguments):
    """The command line that starts `arguments` on a platform of launch.sh; 0 ranks skips mpirun."""
    return ["tests/support/launch.sh", on, str(ranks), *map(str, arguments)]


def launch(on, ranks, *arguments, env=None, stdin=None, timeout=120):
    """Runs to the end and gives the completed process, with its output as text."""
    return subprocess.run(
        command(on, ranks, *arguments),
        env={**os.environ, **(env or {})},
        input=stdin or "",
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
