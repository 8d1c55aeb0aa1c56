"""Destroys many process groups, of any backend, in one order on all ranks."""

import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from cohort.errors import Error
from cohort.report import Item, Report
from cohort.torch import _backend


def live_groups() -> list[Any]:
    """This rank's process groups in the order of their making, which all ranks share."""
    return list(dist.distributed_c10d._world.pg_map)


def destroy_groups(groups: Iterable[Any]) -> Report:
    """Destroys subgroups, newest first, and carries on past errors. Collective over their members.

    Cohort's go in one step, which takes about as long as destroying one. Groups that are gone, or
    that this rank is not in, are passed over.
    """
    wanted = set(groups)
    if dist.group.WORLD is not None and dist.group.WORLD in wanted:
        raise ValueError("the default group is not a subgroup; cohort.torch.destroy ends it")
    doomed = {
        group: _backend.owner_of(group) for group in reversed(live_groups()) if group in wanted
    }
    report = _backend.release([owner for owner in doomed.values() if owner])
    for group, owner in doomed.items():
        report += _destroy(group, listed=owner is None)
    return report


def _destroy(group: Any, *, listed: bool) -> Report:
    start = time.monotonic()
    name, backend = group.group_desc, dist.get_backend(group)
    name = group.group_name if name == "undefined" else name
    try:
        dist.destroy_process_group(group)
    except (RuntimeError, ValueError) as error:
        item = Item("torch-group", name, "", "stranded", f"{backend}: {error}")
        return Report((item,), error=Error(f"destroying process group {name}: {error}"))
    items = (Item("torch-group", name, "", "released", str(backend)),) if listed else ()
    return Report(items, elapsed=time.monotonic() - start)


def destroy() -> Report:
    """torch.distributed.destroy_process_group(), faster and with a report. Collective."""
    world = dist.group.WORLD
    if world is None:
        return Report()
    report = destroy_groups(group for group in live_groups() if group is not world)
    if owner := _backend.owner_of(world):
        report += _backend.release([owner])
    dist.destroy_process_group()
    return report


class Tracker:
    """Records the subgroups that are made from now on, by any means and on any backend.

    It needs no extension, so it also serves programs that keep PyTorch's own NCCL backend.
    """

    def __init__(self) -> None:
        self._spared: weakref.WeakSet[Any] = weakref.WeakSet(live_groups())
        self.report: Report | None = None  # Set at the end of a `with` block.

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        # After an exception the peers may never come, and destroying would wait for them.
        if kind is None:
            self.report = self.destroy().check()

    def spare(self, group: Any) -> None:
        """Leaves a group out. All its members must."""
        if isinstance(group, dist.ProcessGroup):
            self._spared.add(group)

    def groups(self) -> list[Any]:
        return [
            group
            for group in live_groups()
            if not (group in self._spared or group is dist.group.WORLD or _backend.is_root(group))
        ]

    def destroy(self) -> Report:
        """Destroys those that are still alive. Collective over their members."""
        return destroy_groups(self.groups())
