"""Parallel layouts, in Megatron-LM's terms. See docs/layouts.md."""

import ctypes
import dataclasses
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cohort import _native
from cohort.options import GroupOptions


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Sizes and order of the axes. It is checked where it is used."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int | None = None
    order: str = "tp-cp-ep-dp-pp"
    vpp: int | None = None
    optimizer_instances: int = 1
    hierarchical_cp: Sequence[int] = ()
    hybrid_cp: bool = False
    gtp: int = 1
    egtp: int = 1
    local_world: int | None = None
    rank_offset: int = 0
    cpu_twins: bool = False
    group_options: Mapping[str, GroupOptions] = field(default_factory=dict)

    def to_json(self) -> str:
        """As a config file has it, without what is at its default."""
        levels = () if self.hierarchical_cp is None else tuple(self.hierarchical_cp)
        settings = _changed(dataclasses.replace(self, hierarchical_cp=levels))
        if self.group_options:
            settings["group_options"] = {
                kind: _changed(options) for kind, options in self.group_options.items()
            }
        return json.dumps(settings, default=operator.index)  # Takes NumPy's integers.

    def members(self, kind: str, rank: int, world: int) -> tuple[int, ...]:
        """The group of a kind that holds `rank`; empty if none does. Needs no registry."""
        return members_of(self, kind, rank, world)


def _changed(settings: Any) -> dict[str, Any]:
    defaults = type(settings)()
    values = {item.name: getattr(settings, item.name) for item in dataclasses.fields(settings)}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def layout_text(layout: Layout | str) -> str:
    return layout if isinstance(layout, str) else layout.to_json()


def members_of(layout: Layout | str, kind: str, rank: int, world: int) -> tuple[int, ...]:
    query = layout_text(layout), world, kind, rank
    count = ctypes.c_size_t()
    _native.call("layout_group", *query, None, 0, ctypes.byref(count))
    members = (ctypes.c_int * count.value)()
    _native.call("layout_group", *query, members, len(members), ctypes.byref(count))
    return tuple(members)


def lane_of(kind: str) -> str:
    """The lane that a layout gives a kind of group, such as "gradients" for "dp"."""
    return _native.get_text("layout_lane", kind)
