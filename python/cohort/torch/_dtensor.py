"""Keeps DTensor working after a destroy.

Its caches hold meshes, and take two meshes over the same ranks for equal whatever their groups. So
a new mesh would get results that name the destroyed groups of an old one.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from cohort import _patching

# Under torch.distributed.tensor. Each version of PyTorch has some of them.
_CLEARERS = (
    "_api.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear",
    "_api.DTensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_cached.cache_clear",
    "_api.torch._C._clear_DTensor_sharding_propagator_cache",
    "_collective_utils.MeshTopoInfo.build_from_mesh.cache_clear",
    "_redistribute._gen_transform_infos.cache_clear",
    "_redistribute.clear_redistribute_planner_cache",
)

_meshes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_marks = itertools.count(-1, -1)


def install() -> None:
    make: Callable[..., None] = DeviceMesh.__init__

    def remember(mesh: Any, *arguments: Any, **keywords: Any) -> None:
        make(mesh, *arguments, **keywords)
        _meshes[id(mesh)] = mesh

    DeviceMesh.__init__ = _patching.like(make, remember)


def forget(group_names: Collection[str]) -> None:
    """Call it when those groups have been destroyed."""
    # Other threads, autograd's among them, have caches that this one cannot clear. A mesh's thread
    # counts when meshes are compared, so a made-up one keeps what they hold from ever matching.
    mark = next(_marks)
    for key, mesh in list(_meshes.items()):
        if any(name in group_names for name in getattr(mesh, "_dim_group_names", ())):
            hash(mesh)  # Fixes its hash, for the sake of tables that hold it.
            mesh._thread_id = mark
            del _meshes[key]
    for path in _CLEARERS:
        found: Any = sys.modules.get("torch.distributed.tensor")
        for name in path.split("."):
            found = getattr(found, name, None)
        if found:
            found()
