"""Blocking calls that leave Python's signal handlers free to run, or that have a time limit."""

import _thread
import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_SIGNAL_PERIOD = 0.1
# How long a call may go on, after a handler has raised, before it is stopped.
_GRACE = 0.5
# How long a thread may take to go once its function has ended. Later, its id may be another's.
_THREAD_EXIT = 1.0


class Aside(Generic[T]):
    """A function that runs on a thread of its own, or at once if no thread is to be had."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._ended = threading.Event()
        self._task = ""
        self._gone_by = 0.0
        self._value: Any = None
        self.error: BaseException | None = None
        try:
            _thread.start_new_thread(self._run, (True,))
        except RuntimeError:
            self._run(False)

    def _run(self, on_own_thread: bool) -> None:
        if on_own_thread:
            self._task = f"/proc/self/task/{threading.get_native_id()}"
        try:
            self._value = self._function()
        except BaseException as error:
            self.error = error
        del self._function
        self._gone_by = time.monotonic() + _THREAD_EXIT
        self._ended.set()

    def wait(self, seconds: float = float("inf")) -> bool:
        """Whether it has ended. By then its thread is gone too, so that counts of threads hold."""
        until = time.monotonic() + seconds
        while not self._ended.wait(max(0, min(_SIGNAL_PERIOD, until - time.monotonic()))):
            if time.monotonic() >= until:
                return False
        while time.monotonic() < self._gone_by and os.path.exists(self._task):
            time.sleep(0)
        self._task = ""
        return True

    def result(self) -> T:
        self.wait()
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # Its traceback holds this frame.
        value: T = self._value
        return value


def interruptibly(function: Callable[[], T], stop: Callable[[BaseException], object]) -> T:
    """Calls the function while this thread, if it is the main one, goes on serving signals.

    If a handler raises and the call does not end in a moment, `stop` gets the exception.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return function()
    call = Aside(function)
    try:
        call.wait()
    except BaseException as error:
        if not call.wait(_GRACE):
            stop(error)
            call.wait(_GRACE)
        raise
    return call.result()


_drops: list[Aside[None]] = []
_exiting = threading.Event()


def drop_aside(objects: list[Any]) -> None:
    """Empties the list. Each object that nothing else holds is freed on a thread of its own."""
    _drops[:] = [it for it in _drops if not it.wait(0)]
    while objects:
        _drops.append(Aside([objects.pop()].clear))
    if _exiting.is_set():
        await_drops()


def await_drops() -> None:
    for each in list(_drops):
        each.wait()


@atexit.register
def _before_exit() -> None:
    """A thread that comes back from a destructor while Python shuts down can crash the process."""
    _exiting.set()
    await_drops()


os.register_at_fork(after_in_child=_drops.clear)
