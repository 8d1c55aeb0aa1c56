"""A deadline for the calls in a block."""

import contextlib
import ctypes
from collections.abc import Iterator
from datetime import timedelta

from cohort import _native


@contextlib.contextmanager
def deadline(seconds: float | timedelta | None) -> Iterator[None]:
    """Gives the lifecycle calls that this thread makes in the block one deadline between them.

    It takes the place of Options.deadline. Inside another block, the earlier of the two holds. None
    changes nothing.
    """
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    scope = None if seconds is None else _native.get("deadline_begin", float(seconds))
    try:
        yield
    finally:
        _native.raw("deadline_end", scope)


def left() -> float | None:
    """The seconds that are left of this thread's deadline, if it has one."""
    seconds = ctypes.c_double()
    return seconds.value if _native.raw("deadline_left", ctypes.byref(seconds)) else None
