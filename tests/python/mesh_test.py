"""Meshes against PyTorch's own DeviceMesh, as any one rank of a job sees it."""

import itertools
import math
import random

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import cohort


@pytest.mark.parametrize("seed", range(40))
def test_groups_and_coordinates_are_those_of_a_device_mesh(seed):
    pick = random.Random(seed)
    shape = {name: pick.randint(1, 3) for name in "abcde"[: 1 + seed % 5]}
    world = math.prod(shape.values())
    rank = pick.randrange(world)
    kinds = [axes for n in range(len(shape)) for axes in itertools.combinations(shape, n + 1)]
    layout = cohort.Layout(
        mesh=shape | {pick.choice(list(shape)): -1}, groups=["+".join(axes) for axes in kinds]
    )
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
        assert layout.shape(world) == shape
        assert list(layout.coordinates(rank, world).values()) == list(mesh.get_coordinate())
        for axes in kinds:
            group = mesh[axes]._flatten().get_group() if axes[1:] else mesh.get_group(axes[0])
            expected = tuple(dist.get_process_group_ranks(group))
            assert layout.members("+".join(axes), rank, world) == expected
    finally:
        dist.destroy_process_group()


def test_neighbors_and_refusals():
    layout = cohort.Layout(mesh={"row": 2, "col": -1})
    assert layout.neighbor("col", 4, world=6) == 5
    assert layout.neighbor("col", 5, world=6) is None
    assert layout.neighbor("row", 1, world=6, steps=-1, wrap=True) == 4
    assert layout.members("col+row", 1, world=4) == (0, 1, 2, 3)
    with pytest.raises(cohort.Error, match="did you mean col"):
        layout.neighbor("cols", 0, world=6)
    with pytest.raises(cohort.Error, match=r"mesh-size: .* 4 or 6 ranks"):
        layout.coordinates(0, world=5)
