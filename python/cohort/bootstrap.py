"""How the ranks of a registry reach one another before and beside NCCL."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, Protocol

from cohort import _abi, _native


@dataclass(frozen=True)
class Bootstrap:
    """A recipe, from store_bootstrap or mpi_bootstrap, for any number of registries in turn."""

    make: Callable[[], int]  # Gives a new cohort_bootstrap.


class KeyValueStore(Protocol):
    """A store that all ranks reach. It is called on a thread of Cohort's, one call at a time."""

    def set(self, key: str, value: bytes) -> object:
        """Creates or replaces a key."""

    def get(self, key: str) -> bytes | None:
        """The value, or None if there is no such key. Must not wait for it."""

    def add(self, key: str, amount: int) -> int:
        """Atomically adds to a counter, which starts at 0, and returns the sum."""

    def delete(self, key: str) -> object:
        """Removes a key or a counter, if there is one."""


class TorchStore:
    """A torch.distributed.Store as a KeyValueStore."""

    def __init__(self, store: Any) -> None:
        self._original = store  # It may be the server.
        try:
            # A connection of its own, so that the program's waits on the store do not hold ours up.
            self._store = store.clone()
        except (AttributeError, RuntimeError):
            self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return bytes(self._store.get(key)) if self._store.check([key]) else None

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


@_native.callback(c_void_p, c_char_p, c_void_p, c_size_t)
def _set(context: int, key: bytes, value: int, size: int) -> None:
    _native.contexts[context].set(key.decode(), ctypes.string_at(value, size))


@_native.callback(c_void_p, c_char_p, c_void_p)
def _get(context: int, key: bytes, result: int) -> None:
    value = _native.contexts[context].get(key.decode())
    if value is not None:
        _native.call("value_set", result, bytes(value), len(value))


@_native.callback(c_void_p, c_char_p, c_int64, ctypes.POINTER(c_int64))
def _add(context: int, key: bytes, amount: int, result: Any) -> None:
    result[0] = _native.contexts[context].add(key.decode(), amount)


@_native.callback(c_void_p, c_char_p)
def _remove(context: int, key: bytes) -> None:
    _native.contexts[context].delete(key.decode())


@_native.callback(c_void_p)
def _release(context: int) -> None:
    _native.contexts.pop(context, None)


def store_bootstrap(
    store: KeyValueStore, rank: int, size: int, prefix: str = "cohort"
) -> Bootstrap:
    """For jobs without MPI, as under torchrun: this is `rank` of `size`. It has no host backend.

    Registries that are created at the same time on one store need different prefixes.
    """
    if not all(hasattr(store, name) for name in ("set", "get", "add", "delete")):
        raise TypeError(
            "the store needs set, get, add and delete; wrap one of PyTorch's in cohort.TorchStore"
        )

    def make() -> int:
        context = _native.new_context(store)
        calls = _abi.struct(
            "store", context=context, set=_set, get=_get, add=_add, remove=_remove, release=_release
        )
        try:
            return _native.get("store_bootstrap", calls, rank, size, prefix)
        except BaseException:
            del _native.contexts[context]
            raise

    return Bootstrap(make)


def mpi_bootstrap(communicator: Any = None) -> Bootstrap:
    """Over an mpi4py communicator, or over all ranks of the job.

    Without one it initializes MPI, unless that has been done, and then finalizes it at exit.
    """
    _native.load_mpi()
    handle = _start_mpi() if communicator is None else communicator.py2f()
    return Bootstrap(lambda: _native.get("mpi_bootstrap_fortran", handle))


def _start_mpi() -> int:
    started, world = ctypes.c_bool(), ctypes.c_int()
    _native.call("mpi_initialize", ctypes.byref(started), ctypes.byref(world))
    if started:
        _native.after_callbacks.append(_finish_mpi)
    return world.value


def _finish_mpi() -> None:
    # Finalizing waits for all ranks. One that dies of an exception skips it, and mpirun ends all.
    # pytest also sets last_value, for a failed test, but is still there to wait for.
    if getattr(sys, "last_value", None) is None or "pytest" in sys.modules:
        _native.call("mpi_finalize")
