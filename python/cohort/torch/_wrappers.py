"""Wraps those of PyTorch's functions that pass over a backend which they do not know.

For groups on other backends they do what they did, but for the care that DTensor needs.
"""

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from cohort import _patching
from cohort._waiting import Aside, await_drops
from cohort.torch import _backend, _dtensor, _extension, _recorder, _shrink, _world
from cohort.torch._backend import NAME, owner_of
from cohort.torch._nccl_api import KEEP_ON_NCCL
from cohort.torch._restart import restarter_at_work

Function = Callable[..., Any]

# Whether groups that ask for NCCL get Cohort, unless they are made where `stays_on_nccl` is set.
serves_nccl = False
stays_on_nccl = contextvars.ContextVar("stays_on_nccl", default=False)

_signature = functools.cache(inspect.signature)


def _make_group(original: Function, *arguments: Any, **keywords: Any) -> Any:
    call = _signature(original).bind(*arguments, **keywords)
    asked = backend = call.arguments["backend"]
    if serves_nccl and not stays_on_nccl.get():
        backend = call.arguments["backend"] = _instead_of_nccl(asked)
    ours, default = NAME in str(backend), dist.group.WORLD
    if default is None:  # PyTorch's names for groups begin again.
        _recorder.clear()
    with contextlib.ExitStack() as stack:
        device = call.arguments.get("device_id") or _backend.device_id.get()
        stack.callback(_backend.device_id.reset, _backend.device_id.set(device))
        # A group can be split only from a default group of its own backend.
        if default is not None and default.bound_device_id and ours != bool(owner_of(default)):
            stack.enter_context(_backend.unbound())
        stack.enter_context(_undone_on_failure())
        group, store = original(*call.args, **call.kwargs)
    if ours and isinstance(group, dist.ProcessGroup):
        # PyTorch may choose none for two halves, and then warns of that.
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        c10d._world.pg_map[group] = asked, store  # What get_backend tells, and subgroups inherit.
    return group, store


def _instead_of_nccl(backend: str) -> str:
    halves = dist.BackendConfig(backend).get_device_backend_map()
    if "nccl" not in halves.values():
        return backend
    if len(halves) == 1:
        return NAME
    return ",".join(f"{device}:{NAME if it == 'nccl' else it}" for device, it in halves.items())


@contextlib.contextmanager
def _undone_on_failure() -> Iterator[None]:
    """PyTorch drops a backend without a word if a later step fails."""
    older = {world: len(world.owners) for world in _world.worlds}
    try:
        yield
    except BaseException:
        for world in list(_world.worlds):
            for owner in list(world.owners.values())[older.get(world, 0) :]:
                owner.abort() if owner is world.root else _world.release([owner])
        raise


def _end_groups(original: Function, group: Any = None, *, orderly: bool) -> None:
    """Ends Cohort's groups first: PyTorch's order rests on names, in which ranks may differ."""
    names = c10d._world.pg_names
    everything = group is None or group is dist.group.WORLD
    doomed = {it: names[it] for it in (list(names) if everything else [group]) if it in names}
    owners = [owner for owner in map(owner_of, reversed(doomed)) if owner]
    with _extension.alarm_held():
        if not orderly:
            for owner in reversed(owners):  # A root first, which ends all at once.
                owner.give_up()
            _world.release(owners)
        elif owners:
            _world.release_and_log(owners)
        original(group)
        _dtensor.forget(set(doomed.values()))
    if everything and orderly:
        await_drops()


def _abort_nccl(original: Function, backend: Any) -> None:
    """The restarter begins here, and freeing NCCL's communicator waits for Cohort's kernels too."""
    aborts = []
    if restarter_at_work():
        aborts = [Aside(world.give_way_to_restarter) for world in _world.worlds]
    original(backend)
    for each in aborts:
        each.wait()


def _set_timeout(original: Function, timeout: timedelta, group: Any = None) -> None:
    if (owner := owner_of(dist.group.WORLD if group is None else group)) is None:
        original(timeout, group)
        return
    with warnings.catch_warnings():  # For its other half, if it has one.
        warnings.filterwarnings("ignore", "Set timeout is now only supported")
        original(timeout, group)
    owner.set_timeout(timeout.total_seconds())


def _add_ephemeral_timeout(original: Function, timeout: timedelta) -> None:
    original(timeout)
    for owner in filter(None, map(owner_of, c10d._world.pg_map)):
        owner.backend._add_ephemeral_timeout(timeout)


class _AsNccl:
    """torch.distributed for a module that keeps reduce-scatter for backends that it knows."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @staticmethod
    def get_backend(group: Any = None) -> Any:
        ours = owner_of(dist.group.WORLD if group is None else group)
        alone = ours and "," not in dist.get_backend_config(group)
        return dist.Backend.NCCL if alone else dist.get_backend(group)


def _rendezvous(original: Function, tensor: Any, group: Any, *more: Any, **keywords: Any) -> Any:
    try:
        return original(tensor, group, *more, **keywords)
    except RuntimeError as error:
        named = [it for it, name in c10d._world.pg_names.items() if group in (it, name)]
        if not any(map(owner_of, named)):
            raise
        raise dist.DistBackendError(
            f"PyTorch's symmetric memory failed on a group of the cohort backend ({error}); "
            f"{KEEP_ON_NCCL}"
        ) from error


def _wrap_symmetric_memory(module: ModuleType) -> None:
    _patching.wrap(module, {"rendezvous": _rendezvous})


def install() -> None:
    wrappers: dict[str, Function] = {
        "_new_process_group_helper": _make_group,
        "destroy_process_group": functools.partial(_end_groups, orderly=True),
        "_abort_process_group": functools.partial(_end_groups, orderly=False),
    }
    # Where ProcessGroup has these, PyTorch's functions ask every backend.
    if not hasattr(c10d, "set_timeout"):
        wrappers["_set_pg_timeout"] = _set_timeout
    if not hasattr(dist.ProcessGroup, "_add_ephemeral_timeout"):
        wrappers["_add_ephemeral_timeout_for_all_pgs"] = _add_ephemeral_timeout
    if hasattr(c10d, "shrink_group"):
        wrappers["shrink_group"] = _shrink.shrink_group
    _patching.wrap(c10d, wrappers)
    if nccl := getattr(torch._C._distributed_c10d, "ProcessGroupNCCL", None):
        nccl.abort = _patching.like(nccl.abort, functools.partial(_abort_nccl, nccl.abort))
    _patching.when_imported(
        "torch.distributed.nn.functional", lambda module: setattr(module, "dist", _AsNccl())
    )
    _patching.when_imported("torch.distributed._symmetric_memory", _wrap_symmetric_memory)
    _dtensor.install()
    _recorder.install()
