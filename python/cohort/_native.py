"""Loads the libraries and follows the C API's conventions. ctypes releases the GIL in each call."""

import atexit
import ctypes
import functools
import itertools
import operator
import os
import shutil
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from cohort import _abi
from cohort.errors import Code, DeadlineError, Error, StaleError

PACKAGE = Path(__file__).parent
POINTER, SIZE = ctypes.c_void_p, ctypes.c_size_t
_MPIS = {"libmpi.so.40": "Open MPI", "libmpi.so.12": "MPICH", "libmpich.so.12": "MPICH"}

_functions: dict[str, Any] = {}
# What C callbacks act on, by the number that C carries as their context.
contexts: dict[int, Any] = {}
_context_numbers = itertools.count(1)
# Run at exit, once Cohort's threads can no longer call into Python.
after_callbacks: list[Callable[[], None]] = []
_this_thread = threading.local()


def library_folder() -> Path:
    return Path(os.environ.get("COHORT_LIBRARY_DIR") or PACKAGE / "lib").absolute()


def _bind(name: str, signatures: dict[str, str], advice: str) -> None:
    try:
        library = ctypes.CDLL(str(library_folder() / name))
    except OSError as error:
        raise Error(f"could not load {name}: {error}; {advice}", Code.UNAVAILABLE) from None
    for short_name, signature in signatures.items():
        function = library["cohort_" + short_name]
        function.restype = _abi.TYPES[signature[0]]
        function.argtypes = [_abi.TYPES[letter] for letter in signature[2:]]
        _functions[short_name] = function


@functools.cache
def load() -> None:
    _bind("libcohort.so", _abi.FUNCTIONS, "install Cohort with pip, or set COHORT_LIBRARY_DIR")


def _is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


@functools.cache
def load_mpi() -> None:
    load()
    path = library_folder() / "libcohort_mpi.so"
    contents = path.read_bytes() if path.exists() else b""
    needed = next((name for name in _MPIS if name.encode() in contents), "libmpi.so.40")
    if not _is_loaded(needed):
        for other in filter(_is_loaded, _MPIS):
            raise Error(
                f"this Cohort was built for {_MPIS[needed]}, but the program has loaded "
                f"{_MPIS[other]} ({other}); build Cohort with COHORT_MPI set to that MPI's prefix, "
                "or use environment_bootstrap",
                Code.FAILED_PRECONDITION,
            )
        # The library must be that of the launcher, which the loader may not search first.
        launcher = shutil.which("mpirun")
        beside = Path(launcher).resolve().parents[1] / "lib" / needed if launcher else None
        if beside and beside.exists():
            ctypes.CDLL(str(beside))
    advice = f"put {_MPIS[needed]}'s mpirun on the PATH, or use environment_bootstrap"
    _bind("libcohort_mpi.so", _abi.MPI_FUNCTIONS, advice)


def mpi_is_thread_safe() -> bool:
    """Whether MPI, which must be running, was started with MPI_THREAD_MULTIPLE."""
    level = ctypes.c_int()
    ctypes.CDLL(str(library_folder() / "libcohort_mpi.so")).MPI_Query_thread(ctypes.byref(level))
    return level.value >= 3


def raw(name: str, *arguments: Any) -> Any:
    """Calls `cohort_<name>`. Text is encoded, and numbers that C would wrap around are refused."""
    load()
    function = _functions[name]
    return function(*map(_argument, arguments, function.argtypes))


def _argument(value: Any, kind: Any) -> Any:
    if kind is ctypes.c_char_p:
        return encode(value)
    if kind in (ctypes.c_int32, ctypes.c_int64, ctypes.c_size_t):
        return fit(value, kind)
    return ctypes.byref(value) if isinstance(value, ctypes.Structure) else value


def fit(number: int, kind: Any = ctypes.c_int32) -> int:
    number = operator.index(number)
    if kind(number).value != number:
        raise Error(f"{number} is out of range", Code.INVALID_ARGUMENT)
    return number


def call(name: str, *arguments: Any) -> None:
    """Calls a function that can fail, and raises its error."""
    if error := raw(name, *arguments):
        try:
            raise to_exception(error)
        finally:
            raw("error_free", error)


def get(name: str, *arguments: Any) -> int:
    """Calls a function whose last argument takes a pointer, and returns that."""
    result = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(result))
    return result.value or 0


def get_text(name: str, *arguments: Any) -> str:
    text = get(name, *arguments)
    try:
        return decode(ctypes.string_at(text))
    finally:
        raw("string_free", text)


def get_struct(name: str, type_name: str, *arguments: Any) -> Any:
    result = _abi.struct(type_name)
    call(name, *arguments, result)
    return result


def to_exception(error: int) -> Error:
    absent = (ctypes.c_int * raw("error_absent_ranks", error, None, 0))()
    raw("error_absent_ranks", error, absent, len(absent))
    code = Code(raw("error_code", error))
    kind = DeadlineError if code == Code.DEADLINE_EXCEEDED else Error
    if raw("error_is_stale", error):
        kind = StaleError
    return kind(decode(raw("error_message", error)), code, tuple(absent))


def encode(text: str) -> bytes:
    if "\0" in text:
        raise Error(f"{text!r} holds a zero character", Code.INVALID_ARGUMENT)
    return text.encode(errors="backslashreplace")


def decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def array(kind: Any, values: Iterable[Any]) -> tuple[Any, int]:
    """A C array and its length."""
    items = [_argument(value, kind) for value in values]
    return (kind * len(items))(*items), len(items)


def ranks(values: Iterable[int]) -> tuple[Any, int]:
    return array(ctypes.c_int32, values)


def read_array(kind: Any, address: int | None, count: int) -> tuple[Any, ...]:
    return tuple((kind * count).from_address(address)) if address else ()


def site() -> str:
    """The nearest caller that is neither Cohort nor torch.distributed."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = frame.f_globals.get("__name__", "") + "."
        if not module.startswith(("cohort.", "torch.distributed.", "contextlib.")):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "Python"


class Handle:
    """Owns a C handle whose freeing releases nothing else. ctypes takes it as a pointer."""

    def __init__(self, address: int, free: str) -> None:
        self._as_parameter_ = ctypes.c_void_p(address)
        self._address = address
        finalizer: Any = weakref.finalize(self, _functions[free], address)
        finalizer.atexit = False

    def __reduce__(self) -> Any:
        raise TypeError(f"a cohort.{type(self).__name__} cannot be copied or leave its process")


def new_context(target: Any) -> int:
    number = next(_context_numbers)
    contexts[number] = target
    return number


def in_callback() -> bool:
    return getattr(_this_thread, "in_callback", False)


def callback(*argument_types: Any) -> Callable[[Callable[..., None]], ctypes.c_void_p]:
    """Makes a C function, for good, that returns what the Python one raises as a cohort_error."""

    def make(function: Callable[..., None]) -> ctypes.c_void_p:
        def guarded(*arguments: Any) -> int:
            outer, _this_thread.in_callback = in_callback(), True
            try:
                function(*arguments)
            except BaseException as error:  # It must not unwind into C.
                return from_exception(error)
            finally:
                _this_thread.in_callback = outer
            return 0

        prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, *argument_types)
        return ctypes.cast(prototype(guarded), ctypes.c_void_p)

    return make


def from_exception(error: BaseException) -> int:
    if isinstance(error, Error):
        code, message = error.code, str(error)
    else:
        code, message = Code.UNKNOWN, traceback.format_exception_only(error)[0].strip()
    return int(raw("error_new", code, message.replace("\0", " ")))


def version() -> str:
    """The release of the library that is loaded."""
    return decode(raw("version"))


@atexit.register
def _stop(process: int = os.getpid()) -> None:
    # A thread that enters a finalizing interpreter is killed, or crashes the process. Registries
    # that are still open are left alone: ending one is collective, and peers may never come.
    if _functions and os.getpid() == process:
        raw("stop_callbacks", 2.0)
        for action in after_callbacks:
            action()
