"""Runs a tool as in `tool | true`."""

import os
import subprocess


def run_unread(*command):
    """Gives the exit status of a command whose standard output is a pipe with no reader."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        return subprocess.run(command, stdout=pipe, timeout=60, check=False).returncode
