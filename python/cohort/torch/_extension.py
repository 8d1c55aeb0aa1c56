"""Loads the backend's C++ half, which pip builds against the user's PyTorch."""

import atexit
import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from cohort import _native
from cohort._torch_versions import check_version

_INTERFACE = 3  # As in module.cpp.
_BUILD = "build it with: pip install --no-build-isolation --force-reinstall --no-deps "
_BUILD += str(_native.PACKAGE / "backend")


@functools.cache
def load() -> Any:
    check_version(str(torch.__version__))
    _native.load()
    try:
        extension = importlib.import_module("cohort_torch")
    except ImportError as error:
        raise ImportError(f"the cohort backend needs its extension ({error}); {_BUILD}") from None
    if extension.torch_version != str(torch.__version__):
        raise ImportError(
            f"cohort_torch was built for PyTorch {extension.torch_version}, "
            f"not {torch.__version__}; {_BUILD}"
        )
    if getattr(extension, "interface", 1) != _INTERFACE:
        raise ImportError(f"cohort_torch was built for another release of Cohort; {_BUILD}")
    process = os.getpid()
    atexit.register(lambda: os.getpid() == process and extension.stop_polling())
    return extension


def is_loaded() -> bool:
    return bool(load.cache_info().currsize)


@contextlib.contextmanager
def alarm_held() -> Iterator[None]:
    """For a teardown. If it cuts this thread's work short, the error comes once it is over."""
    if not is_loaded():
        yield
        return
    load().hold_alarm()
    try:
        yield
    finally:
        load().resume_alarm()
