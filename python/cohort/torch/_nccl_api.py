"""What programs ask of PyTorch's NCCL backend beyond c10d's interface, for Cohort's backend."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from cohort import _patching
from cohort.errors import Error
from cohort.torch import _extension
from cohort.torch._world import Owner, worlds

KEEP_ON_NCCL = (
    "leave this group on PyTorch's NCCL backend, where Cohort can still track it: with "
    'new_group(backend="nccl"), cohort.megatron.enable(keep_nccl=[...]), --keep-nccl for the '
    "launcher, or --cohort-keep-nccl for pytest"
)


def find_owner(backend: Any) -> Owner | None:
    return next((it.owners[backend] for it in worlds if backend in it.owners), None)


@contextlib.contextmanager
def _using(backend: Any) -> Iterator[Owner]:
    """Failures come as the NCCL backend's do."""
    if (owner := find_owner(backend)) is None:
        raise dist.DistBackendError("cohort: this process group has been destroyed")
    try:
        yield owner
    except Error as error:
        raise dist.DistBackendError(str(error)) from error


def _comm_ptr(backend: Any) -> int:
    """The ncclComm_t, until the group is destroyed. If it has to be made, all members must call."""
    with _using(backend) as owner:
        address = owner.group.nccl()
        backend.note_caller()
        return address


def register_mem_pool(backend: Any, pool: Any, symm: bool = False) -> None:
    """Registers the pool's memory, and what use_mem_pool adds to it later, until the group ends.

    With `symm` as windows, which all members must do alike.
    """
    with _using(backend) as owner:
        # Keeping the pool keeps PyTorch from freeing memory that NCCL still has.
        owner.pools.setdefault(pool.id, (pool, symm, {}))
        _register_new_segments(owner, pool)


def deregister_mem_pool(backend: Any, pool: Any) -> None:
    with _using(backend) as owner:
        _, _, attachments = owner.pools.pop(pool.id, (None, None, {}))
        for attachment in reversed(attachments.values()):
            owner.registry.release(attachment).check()


def _register_new_segments(owner: Owner, pool: Any) -> None:
    _, as_windows, attachments = owner.pools[pool.id]
    world = owner.registry
    for segment in pool.snapshot() if owner.group.size > 1 else ():
        address, size = segment["address"], segment["total_size"]
        if address not in attachments:
            interface = {"data": (address, False), "shape": (size,), "typestr": "|u1"}
            memory = SimpleNamespace(__cuda_array_interface__=interface)
            register = world.register_window if as_windows else world.register_buffer
            attachments[address] = register([owner.group], memory)


@contextlib.contextmanager
def _use_mem_pool(
    original: Callable[..., Any], pool: Any, *arguments: Any, **keywords: Any
) -> Iterator[Any]:
    with original(pool, *arguments, **keywords) as entered:
        yield entered
    for owner in [it for world in worlds for it in world.owners.values() if pool.id in it.pools]:
        _register_new_segments(owner, pool)


@functools.cache
def _allocator() -> Any:
    return torch._C._cuda_customAllocator(*_extension.load().nccl_allocator)


def _missing(backend: Any, name: str) -> Any:
    message = f"the cohort backend has no {name!r}"
    if not name.startswith("__"):
        message += f"; if the program needs it, {KEEP_ON_NCCL}"
    raise AttributeError(message)


@functools.cache
def install(extension: Any) -> None:
    for method in (_comm_ptr, register_mem_pool, deregister_mem_pool):
        setattr(extension.Backend, method.__name__, method)
    extension.Backend.mem_allocator = property(lambda _: _allocator())
    extension.Backend.__getattr__ = _missing
    _patching.wrap(torch.cuda.memory, {"use_mem_pool": _use_mem_pool})
