"""A DeviceMesh from a layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from cohort.errors import Code, Error
from cohort.layout import Layout, describe, lane_of, members_of
from cohort.options import GroupOptions, GroupSpec
from cohort.torch import _backend


def device_mesh(layout: Layout | str, dims: Sequence[str] | None = None) -> Any:
    """A DeviceMesh whose dimensions are kinds of the layout's groups. Collective over all ranks.

    By default they are a mesh's axes, or ("pp", "dp", "cp", "tp") for Megatron's sizes. The kinds
    must tile the ranks, as ("pp", "dp-cp", "tp") and ("replica+shard", "tensor") may too. Groups
    are on the default group's backend, and on Cohort's each has its kind's lane and options.
    """
    from torch.distributed.device_mesh import DeviceMesh

    world = dist.get_world_size()
    described = describe(layout, world)
    if dims is None:
        axes = [axis["name"] for axis in described["axes"]]
        dims = axes if described["is_mesh"] else ("pp", "dp", "cp", "tp")
    # Rank 0's group of a kind lists the offsets along that dimension.
    offsets = [members_of(layout, kind, 0, world) for kind in dims]
    mesh = torch.zeros((), dtype=torch.int, device="cpu")
    if math.prod(map(len, offsets)) == world:
        for steps in offsets:
            mesh = mesh.unsqueeze(-1) + torch.tensor(steps, dtype=torch.int, device="cpu")
    if not dims or sorted(mesh.flatten().tolist()) != list(range(world)):
        sizes = ", ".join(f"{kind} {len(it)}" for kind, it in zip(dims, offsets, strict=True))
        message = f"{sizes} do not tile {world} ranks; name each axis of one grid once"
        raise Error(message, Code.INVALID_ARGUMENT)

    owner = _backend.owner_of(dist.group.WORLD)
    own = []
    for dim, kind in enumerate(dims):
        made = described["kinds"].get(kind)
        if made is None:  # A fallback, or axes that the mesh's groups do not list.
            made = {"lane": kind if described["is_mesh"] else lane_of(kind), "options": {}}
        spec = GroupSpec(name=kind, lane=made["lane"], options=GroupOptions(**made["options"]))
        for ranks in mesh.movedim(dim, -1).reshape(-1, mesh.size(dim)).tolist():
            group = dist.new_group(ranks, pg_options=spec if owner else None, group_desc=kind)
            if dist.get_rank() in ranks:
                own.append(group)
    types = {device.type for device in dist.group.WORLD._device_types}
    on_gpu = "cuda" in types and dist.get_backend() != "gloo" and torch.cuda.is_available()
    return DeviceMesh.from_group(own, "cuda" if on_gpu else "cpu", mesh, mesh_dim_names=tuple(dims))
