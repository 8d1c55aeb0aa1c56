"""Starts the tools that come in the wheel. pip makes a command of each function."""

import functools
import os
import signal
import sys
from pathlib import Path


def _become(tool: str) -> None:
    # Python ignores these, and the tool and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    path = Path(__file__).parent / "bin" / f"cohort-{tool}"
    os.execv(path, [str(path), *sys.argv[1:]])


doctor, plan, sim, stress, watch = (
    functools.partial(_become, tool) for tool in ("doctor", "plan", "sim", "stress", "watch")
)
