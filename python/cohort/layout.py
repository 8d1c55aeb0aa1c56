"""Parallel layouts, in Megatron-LM's terms or as a mesh. See docs/layouts.md and docs/meshes.md."""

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
    """Megatron's sizes and their order, or else a mesh. It is checked where it is used."""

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
    mesh: Mapping[str, int] = field(default_factory=dict)  # Slowest first; one size may be -1.
    groups: Sequence[str] = ()  # A mesh's further kinds, such as "replica+shard".
    lanes: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        """As a config file has it, without what is at its default."""
        levels = () if self.hierarchical_cp is None else tuple(self.hierarchical_cp)
        plain = dataclasses.replace(
            self,
            hierarchical_cp=levels,
            mesh=dict(self.mesh),
            groups=self.groups if isinstance(self.groups, str) else tuple(self.groups),
            lanes=dict(self.lanes),
        )
        settings = _changed(plain)
        if self.group_options:
            settings["group_options"] = {
                kind: _changed(options) for kind, options in self.group_options.items()
            }
        return json.dumps(settings, default=operator.index)  # Takes NumPy's integers.

    def members(self, kind: str, rank: int, world: int) -> tuple[int, ...]:
        """The group of a kind that holds `rank`; empty if none does. Needs no registry."""
        return members_of(self, kind, rank, world)

    def shape(self, world: int) -> dict[str, int]:
        """Each axis's size, slowest first. For Megatron's sizes, those of the dense grid."""
        return {axis["name"]: axis["size"] for axis in describe(self, world)["axes"]}

    def coordinates(self, rank: int, world: int) -> dict[str, int]:
        """The rank's place on each axis of shape()."""
        names = list(self.shape(world))
        found, count = (ctypes.c_int * len(names))(), ctypes.c_size_t()
        query = self.to_json(), world, rank
        _native.call("layout_coordinates", *query, found, len(found), ctypes.byref(count))
        return dict(zip(names, found, strict=True))

    def neighbor(
        self, axis: str, rank: int, world: int, steps: int = 1, *, wrap: bool = False
    ) -> int | None:
        """The rank `steps` further along an axis; None past the edge, unless it wraps."""
        found = ctypes.c_int()
        query = self.to_json(), world, rank, axis, steps, wrap
        _native.call("layout_neighbor", *query, ctypes.byref(found))
        return found.value if found.value >= 0 else None


def _changed(settings: Any) -> dict[str, Any]:
    defaults = type(settings)()
    values = {item.name: getattr(settings, item.name) for item in dataclasses.fields(settings)}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def layout_text(layout: Layout | str) -> str:
    return layout if isinstance(layout, str) else layout.to_json()


def describe(layout: Layout | str, world: int) -> Any:
    return json.loads(_native.get_text("layout_describe", layout_text(layout), world))


def members_of(layout: Layout | str, kind: str, rank: int, world: int) -> tuple[int, ...]:
    query = layout_text(layout), world, kind, rank
    count = ctypes.c_size_t()
    _native.call("layout_group", *query, None, 0, ctypes.byref(count))
    members = (ctypes.c_int * count.value)()
    _native.call("layout_group", *query, members, len(members), ctypes.byref(count))
    return tuple(members)


def lane_of(kind: str) -> str:
    """The usual lane of one of Megatron's kinds, such as "gradients" for "dp"."""
    return _native.get_text("layout_lane", kind)
