"""How the ranks of a registry reach one another before and beside NCCL."""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any, Protocol

from cohort import _abi, _hosting, _native
from cohort.errors import Code, Error

# Never a value of Cohort's.
_ABSENT = b"cohort: no such key"


@dataclass(frozen=True)
class Bootstrap:
    """A recipe, from one of this module's functions, for any number of registries in turn."""

    make: Callable[[], int]  # Gives a new cohort_bootstrap.
    _visit: Callable[[], _hosting.Visit] | None = field(default=None, repr=False)
    _any_thread: Callable[[], bool] = field(default=lambda: True, repr=False)  # May make calls.


@dataclass(frozen=True, kw_only=True)
class Launch(Bootstrap):
    """A bootstrap that knows this process's place in its job."""

    rank: int
    size: int
    local_rank: int | None  # Among the ranks of its node, if the launcher tells.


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
        if not self._can_compare:
            return bytes(self._store.get(key)) if self._store.check([key]) else None
        # PyTorch's get waits for a missing key, and one that check has just seen may be gone by
        # then. This cannot match, and gives the value or else what was expected.
        value = bytes(self._store.compare_set(key, _ABSENT, _ABSENT))
        return None if value == _ABSENT else value

    @functools.cached_property
    def _can_compare(self) -> bool:
        """A store that is written in Python may lack compare_set."""
        try:
            return bytes(self._store.compare_set("cohort/probe", _ABSENT, _ABSENT)) == _ABSENT
        except (AttributeError, RuntimeError, TypeError):
            return False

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
    store: KeyValueStore | str, rank: int, size: int, prefix: str = "cohort"
) -> Bootstrap:
    """For jobs without MPI, as under torchrun: this is `rank` of `size`. It has no host backend.

    The store is an object, or an address: "file:///FOLDER" or "redis://[:PASSWORD@]HOST:PORT".
    Registries that are created at the same time on one store need different prefixes.
    """
    make = _maker("store_bootstrap", store, rank, size, prefix)
    if isinstance(store, TorchStore):
        return _over_torch_store(make, store._original, rank, size, prefix)
    return Bootstrap(make)


def join_bootstrap(store: KeyValueStore | str, prefix: str = "cohort") -> Bootstrap:
    """For a process that joins the running job whose store_bootstrap has that store and prefix."""
    return Bootstrap(_maker("join_bootstrap", store, prefix))


def _maker(function: str, store: KeyValueStore | str, *arguments: Any) -> Callable[[], int]:
    if isinstance(store, str):
        return _at_address(f"{function}_at", store, *arguments)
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
            return _native.get(function, calls, *arguments)
        except BaseException:
            del _native.contexts[context]
            raise

    return make


def _at_address(function: str, address: str, *arguments: Any) -> Callable[[], int]:
    if "\0" in address:  # The usual error would quote it, password and all.
        raise Error("the store's address holds a zero character", Code.INVALID_ARGUMENT)

    def make() -> int:  # Unlike a partial, it does not show the address in the recipe's repr.
        return _native.get(function, address, *arguments)

    _native.raw("bootstrap_free", make())  # A bad address is refused here.
    return make


def environment_bootstrap(name: str = "registry") -> Launch:
    """From what torchrun, srun or an mpirun has put in the environment. It has no host backend.

    The store is the one in COHORT_STORE, which a job on one node need not set. Registries of one
    job that are created at the same time need different names.
    """
    found = _abi.struct("launch")
    _native.raw("bootstrap_free", _native.get("environment_bootstrap", name, found))
    return Launch(
        functools.partial(_native.get, "environment_bootstrap", name, None),
        rank=found.rank,
        size=found.size,
        local_rank=found.local_rank if found.local_rank >= 0 else None,
    )


def _over_torch_store(
    make: Callable[[], int], store: Any, rank: int, size: int, prefix: str = "cohort"
) -> Bootstrap:
    """A rank may be the store's host, and must then be the last to leave."""
    if (port := _hosting.tcp_port(store)) is None or size < 2:
        return Bootstrap(make)
    return Bootstrap(make, lambda: _hosting.Visit(TorchStore(store), port, rank, size, prefix))


def mpi_bootstrap(communicator: Any = None) -> Bootstrap:
    """Over an mpi4py communicator, or over all ranks of the job.

    Without one it initializes MPI, unless that has been done, and then finalizes it at exit.
    """
    _native.load_mpi()
    handle = _start_mpi() if communicator is None else communicator.py2f()
    make = functools.partial(_native.get, "mpi_bootstrap_fortran", handle)
    return Bootstrap(make, _any_thread=_native.mpi_is_thread_safe)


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
