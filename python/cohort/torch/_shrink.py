"""torch.distributed.shrink_group for Cohort's groups."""

import dataclasses
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from cohort.errors import Code, Error
from cohort.options import GroupSpec, Options
from cohort.torch import _backend, _extension
from cohort.torch._world import Owner


def shrink_group(
    original: Callable[..., Any],
    ranks_to_exclude: list[int],
    group: Any = None,
    shrink_flags: int = 0,
    pg_options: Any = None,
) -> Any:
    """Ends the group by force, since the excluded ranks take no part, and makes another."""
    owner = _backend.owner_of(dist.group.WORLD if group is None else group)
    if owner is None:
        return original(ranks_to_exclude, group, shrink_flags, pg_options)
    private: Any = c10d
    private._validate_shrink_inputs(ranks_to_exclude, shrink_flags)
    target = private._prepare_shrink_target_group(group)
    excluded = private._validate_and_process_excluded_ranks(ranks_to_exclude, target)
    group = target["process_group"]
    staying = [rank for rank in range(group.size()) if rank not in excluded]
    is_root = owner is owner.registry.root
    if is_root and owner.registry.backend == "host":
        message = "without a GPU the first group cannot shrink, since MPI numbers its ranks"
        raise Error(message, Code.FAILED_PRECONDITION)
    if is_root and group is not dist.group.WORLD:
        message = "the first cohort group of a world can shrink only if it is the default group"
        raise Error(message, Code.FAILED_PRECONDITION)
    if shrink_flags != private.SHRINK_ABORT:
        _finish_together(owner, staying)
    timeout = timedelta(seconds=owner._usual_timeout())
    with _extension.alarm_held():
        remake = _remake_default if is_root else _remake_subgroup
        return remake(group, owner, staying, timeout, pg_options)


def _finish_together(owner: Owner, staying: list[int]) -> None:
    """An abort could cut short the work of a peer that is a little behind."""
    for each in owner.groups():
        each.synchronize()
    members = [owner.group.ranks[rank] for rank in staying]
    meeting = owner.registry.new_group(members, GroupSpec(name="shrinking", deferred=True))
    meeting.agree_on_replay(None)
    owner.registry.release(meeting)


def _remake_default(
    group: Any, owner: Owner, staying: list[int], timeout: timedelta, pg_options: Any
) -> Any:
    world, rank, device_id = owner.registry, staying.index(group.rank()), group.bound_device_id
    backend, store = c10d._world.pg_map[group]
    options = pg_options if isinstance(pg_options, Options) else world.asked or world.options
    c10d._abort_process_group()
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("shrunk", store),
        rank=rank,
        world_size=len(staying),
        timeout=timeout,
        pg_options=dataclasses.replace(options, backend="nccl", device=world._device),
        device_id=device_id,
    )
    return dist.group.WORLD


def _remake_subgroup(
    group: Any, owner: Owner, staying: list[int], timeout: timedelta, pg_options: Any
) -> Any:
    known_as = dist.get_process_group_ranks(group)
    members, rank = [known_as[it] for it in staying], staying.index(group.rank())
    backend, store = c10d._world.pg_map[group]
    name: Any = f"{group.group_name}:shrunk"
    owner.registry.give_up(f"process group {owner.group.name!r} was shrunk", only=owner.groups())
    dist.destroy_process_group(group)
    shrunk, _ = c10d._new_process_group_helper(
        *(len(members), rank, members, backend, store, name),
        backend_options=pg_options or dataclasses.replace(owner.spec, name=""),
        timeout=timeout,
        group_desc=name,
    )
    c10d._world.pg_group_ranks[shrunk] = {it: place for place, it in enumerate(members)}
    return shrunk
