"""Gives each of PyTorch's requests for a group to the world in whose numbering it is made.

Usually there is one world, whose root is PyTorch's default group. A group that cannot be read in
that numbering, as when it has a store of its own, is the root of another.
"""

import contextlib
import contextvars
import dataclasses
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cohort.errors import Code, Error
from cohort.group import Group
from cohort.options import GroupOptions, GroupSpec, Options
from cohort.registry import Registry
from cohort.torch import _extension, _nccl_api
from cohort.torch._world import Owner, Request, World, open_world, worlds

NAME = "cohort"
_UNSET = -(2**31)  # In an ncclConfig_t.

usual_options = Options()  # For a registry that is given none.

# The device_id of the group that is being made, which PyTorch does not pass on to a backend.
device_id: contextvars.ContextVar[Any] = contextvars.ContextVar("device_id", default=None)


def create_backend(request: Any, options: Any) -> Any:
    """What PyTorch calls on each member of a new group, with the caller's pg_options."""
    _nccl_api.install(_extension.load())
    if request.timeout <= timedelta(0):
        raise Error(f"timeout is {request.timeout}; it must be above zero", Code.INVALID_ARGUMENT)
    members = list(request.global_ranks_in_group)
    settings = options if isinstance(options, Options) else None
    spec = spec_of(None if settings else options)
    main = main_world()
    if main and members:
        if settings:
            message = "there is a cohort registry already; destroy its process groups first"
            raise Error(message, Code.FAILED_PRECONDITION)
        return main.add(members, spec, request.timeout).backend

    spans_default = bool(members) and members == list(range(dist.get_world_size()))
    ranks = members or range(request.group_size)
    meeting = Request(request.store, request.group_rank, ranks, request.timeout)
    chosen = settings or usual_options
    if members and not spans_default and not _on_gpus(chosen):
        raise Error(
            "without a GPU, the first cohort group must span all ranks in ascending order: use the "
            'backend in init_process_group, or call new_group(backend="cohort") first',
            Code.FAILED_PRECONDITION,
        )
    world = _open_registry(meeting, chosen)
    world.asked = settings
    if spans_default:
        world.default_group = weakref.ref(dist.group.WORLD)
    return world.start(meeting, spec).backend


def _on_gpus(options: Options) -> bool:
    if options.backend != "auto":
        return options.backend == "nccl"
    return worlds[0].backend == "nccl" if worlds else torch.cuda.device_count() > 0


def _open_registry(request: Request, options: Options) -> World:
    if not _on_gpus(options):
        return open_world(request, dataclasses.replace(options, backend="host"))
    device, source = _choose_device(options)
    try:
        return open_world(request, dataclasses.replace(options, backend="nccl", device=device))
    except Error as error:
        if "GPU" in str(error) and error.code == Code.INVALID_ARGUMENT:
            error.args = (f"{error}. On this rank the GPU was chosen by {source}",)
        raise


def _choose_device(options: Options) -> tuple[int | None, str]:
    """Also says how, and what to change. Many programs call set_device only afterwards."""
    if options.device is not None:
        return options.device, "Options.device"
    if (given := device_id.get()) is not None:
        return given.index, "device_id"
    if worlds:
        return worlds[0]._device, "an earlier group"
    if torch.cuda.is_initialized():
        advice = "call torch.cuda.set_device first, or pass device_id"
        return torch.cuda.current_device(), f"PyTorch's current device; {advice}"
    local_rank, count = os.environ.get("LOCAL_RANK", ""), torch.cuda.device_count()
    if local_rank.isdecimal() and count:
        return int(local_rank) % count, "LOCAL_RANK; correct that, or pass device_id"
    return None, "the rank's place on its node"


def spec_of(options: Any) -> GroupSpec:
    """pg_options as a GroupSpec. Those of PyTorch's NCCL backend carry over."""
    if options is None or isinstance(options, GroupSpec):
        return options or GroupSpec()
    if not hasattr(options, "is_high_priority_stream"):
        raise TypeError(f"pg_options must be a cohort.GroupSpec, not {type(options).__name__}")
    config = getattr(options, "config", None)

    def number(name: str) -> int | None:
        value = getattr(config, name, _UNSET)
        return None if value == _UNSET else int(value)

    return GroupSpec(
        options=GroupOptions(
            min_ctas=number("min_ctas"),
            max_ctas=number("max_ctas"),
            cga_cluster_size=number("cga_cluster_size"),
            cta_policy=number("cta_policy"),
            nvls_ctas=number("nvls_ctas"),
            traffic_class=number("traffic_class"),
            net_name=getattr(config, "net_name", None) or "",
            high_priority_stream=options.is_high_priority_stream,
        )
    )


def owner_of(group: Any) -> Owner | None:
    """None unless it is a live process group on Cohort."""
    for device in getattr(group, "_device_types", ()) if worlds else ():
        backend = group._get_backend(device)
        if owner := _nccl_api.find_owner(getattr(backend, "wrapped_pg", backend)):
            return owner
    return None


def main_world() -> World | None:
    """The world that is numbered as PyTorch's default group is."""
    default = dist.group.WORLD
    if owner := owner_of(default):
        return owner.registry
    for world in worlds:
        if world.default_group and default is not None and world.default_group() is default:
            return world
    return None


def is_root(group: Any) -> bool:
    """Whether the main world ends with it."""
    owner = owner_of(group)
    return owner is not None and owner is owner.registry.root and owner.registry is main_world()


def registry() -> Registry:
    """The registry behind PyTorch's groups, to attach things to them or to look inside."""
    if not worlds:
        raise Error('no group uses the "cohort" backend yet', Code.FAILED_PRECONDITION)
    return main_world() or worlds[0]


def group_of(group: Any = None) -> Group:
    """The Cohort group behind a process group, or behind the default one."""
    owner = owner_of(dist.group.WORLD if group is None else group)
    if owner is None:
        raise Error('that is not a live group of the "cohort" backend', Code.NOT_FOUND)
    return owner.group


def ensure_root(options: Options | None = None, timeout: timedelta | None = None) -> None:
    """Lets Cohort make groups although the default group is another backend's. Collective."""
    if main_world() is None:
        with unbound():
            dist.new_group(backend=NAME, pg_options=options, timeout=timeout, group_desc=NAME)


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Hides the default group's device_id from new_group.

    Given one, it connects each group at once, and has the ranks outside a group split the default
    group's NCCL communicator, which the members of a Cohort group never join.
    """
    world = dist.distributed_c10d._get_default_group()
    device, world.bound_device_id = world.bound_device_id, None
    token = device_id.set(device_id.get() or device)
    try:
        yield
    finally:
        device_id.reset(token)
        world.bound_device_id = device
