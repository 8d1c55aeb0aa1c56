"""Runs cohort-switch over the simulator's driver, and Python functions under it."""

import inspect
import textwrap

from tests.support import launch

TOOL = ["tests/switch/machine.sh", "tools/cohort-switch"]


def switch(*arguments, **options):
    return launch.launch("sim", 0, *TOOL, *arguments, **options)


def python(body):
    """The command that calls a function with tests/switch/rank.py, and a few modules imported."""
    source = textwrap.dedent(inspect.getsource(body))
    imports = "import os, subprocess, sys, threading\nfrom tests.switch import rank"
    return ["python3", "-c", f"{imports}\n{source}\n{body.__name__}(rank)"]


def inside(body, *flags, status=0, env=None):
    """Runs a function under the switch, and gives what was said on standard error."""
    done = switch(*flags, "--", *python(body), env=env)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done.stderr
