"""Destroys many process groups, of any backend, in one order on all ranks."""

import os
import time
import weakref
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from cohort._waiting import Aside
from cohort.errors import Code, Error
from cohort.report import Item, Report
from cohort.torch import _backend, _dtensor, _extension, _world


def live_groups() -> list[Any]:
    """This rank's process groups in the order of their making, which all ranks share."""
    return list(dist.distributed_c10d._world.pg_map)


def destroy_groups(groups: Iterable[Any], *, deadline: float | timedelta | None = None) -> Report:
    """Destroys subgroups and carries on past errors. Collective over their members.

    Cohort's go in one step, and PyTorch's NCCL groups side by side, so all take about as long as
    one. One of PyTorch's that outlasts `deadline`, or else its own timeout, is left behind as
    stranded. Groups that are gone, or that this rank is not in, are passed over. With
    Options.keep_idle it recycles Cohort's, so all members must use this call.
    """
    return _destroy_groups(groups, deadline, wait=True)


def _destroy_groups(
    groups: Iterable[Any], deadline: float | timedelta | None, *, wait: bool
) -> Report:
    wanted = set(groups)
    if dist.group.WORLD is not None and dist.group.WORLD in wanted:
        raise ValueError("the default group is not a subgroup; cohort.torch.destroy ends it")
    doomed = {
        group: _backend.owner_of(group) for group in reversed(live_groups()) if group in wanted
    }
    with _extension.alarm_held():
        report = _world.release([owner for owner in doomed.values() if owner], wait=wait, keep=True)
        began = time.monotonic()
        endings = [_Ending(group, deadline, listed=not owner) for group, owner in doomed.items()]
        for ending in endings:
            report += ending.report(began)
        return report + Report(elapsed=time.monotonic() - began if endings else 0)


class _Ending:
    """destroy_process_group of one subgroup, on a thread of its own if it could block."""

    def __init__(self, group: Any, deadline: float | timedelta | None, *, listed: bool) -> None:
        self._group, self._listed = group, listed
        self._name = group.group_name if group.group_desc == "undefined" else group.group_desc
        self._backend = str(dist.get_backend(group))
        self._error: Exception | None = None
        self._call: Aside[None] | None = None
        if listed and self._backend not in ("gloo", "fake"):
            limit = deadline or _timeout_of(group)
            self._seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
            self._call = Aside(self._destroy)
        else:
            self._destroy()

    def _destroy(self) -> None:
        try:
            dist.destroy_process_group(self._group)
        except (RuntimeError, ValueError) as error:
            self._error = error

    def report(self, began: float) -> Report:
        code = Code.UNKNOWN
        if self._call and self._call.wait(began + self._seconds - time.monotonic()):
            self._call.result()
        elif self._call:
            _unlist(self._group)
            code = Code.DEADLINE_EXCEEDED
            self._error = TimeoutError(
                f"its shutdown did not end within {self._seconds:g} s: a CUDA graph that captured "
                "it still exists, or a peer is lost; reset such graphs first. It is freed if its "
                "thread ever gets on"
            )
        if self._error:
            item = Item(
                "torch-group", self._name, "", "stranded", f"{self._backend}: {self._error}"
            )
            error = Error(f"destroying process group {self._name}: {self._error}", code)
            return Report((item,), error=error)
        released = Item("torch-group", self._name, "", "released", self._backend)
        return Report((released,) if self._listed else ())


def _timeout_of(group: Any) -> timedelta:
    options: list[Any] = [
        getattr(group._get_backend(it), "options", 0) for it in group._device_types
    ]
    found = [it._timeout for it in options if hasattr(it, "_timeout")]
    return min(found, default=timedelta(minutes=10))


def _unlist(group: Any) -> None:
    """What destroy_process_group would do after the shutdown, so that it is not tried again."""
    world = dist.distributed_c10d._world
    name = world.pg_names.get(group)
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag"):
        getattr(world, table).pop(group, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [it for it in tagged if it is not group]
    if name is not None:
        dist.distributed_c10d._unregister_process_group(name)
        _dtensor.forget({name})


def destroy() -> Report:
    """torch.distributed.destroy_process_group(), faster and with a report. Collective."""
    default = dist.group.WORLD
    if default is None:
        return Report()
    with _extension.alarm_held():
        ours = {it: owner for it in reversed(live_groups()) if (owner := _backend.owner_of(it))}
        others = [it for it in live_groups() if it is not default and it not in ours]
        report = _world.release(list(ours.values())) + destroy_groups(others)
        dist.destroy_process_group()
    return report


class Tracker:
    """Records the subgroups that are made from now on, by any means and on any backend.

    It needs no extension, so it also serves programs that keep PyTorch's own NCCL backend.
    `deadline` is as for destroy_groups.
    """

    def __init__(self, *, deadline: float | timedelta | None = None) -> None:
        self._deadline, self._process = deadline, os.getpid()
        self._spared: weakref.WeakSet[Any] = weakref.WeakSet(live_groups())
        self.report: Report | None = None  # Set at the end of a `with` block.

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        # After an exception the peers may never come, and destroying would wait for them.
        if kind is None and os.getpid() == self._process:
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
        return destroy_groups(self.groups(), deadline=self._deadline)
