"""The backend's lifecycle as it is on GPUs, under torchrun on four ranks of the simulator.

PyTorch for the CPU has no CUDA tensors, so the traffic goes through the Cohort groups behind it.
"""

import datetime
import gc
import os
from pathlib import Path

import cohort.megatron
import cohort.torch
import pytest
import stand_in
import torch
import torch.distributed as dist

import cohort

RANK = int(os.environ["RANK"])
dist.Backend.backend_capability["cohort"] = ["cuda"]
gc.freeze()


@pytest.fixture
def registry(request):
    backend = getattr(request, "param", "cohort")
    options = cohort.Options(backend="nccl", device=RANK)
    dist.init_process_group(backend, pg_options=options, timeout=datetime.timedelta(seconds=60))
    yield cohort.torch.registry()
    report = cohort.torch.destroy().check()
    assert report.forced is None


def communicators(registry):
    return registry.inventory().count("communicator")


def test_a_group_is_made_at_first_use_and_its_pairs_go_with_it(registry):
    group = dist.new_group()
    assert communicators(registry) == 0
    cohort.torch.group_of(group).barrier()
    assert communicators(registry) == 1
    if RANK in (0, 3):
        cohort.torch._backend.owner_of(group).pair(3 - RANK)
        registry.find((0, 3)).barrier()
        assert communicators(registry) == 2
    dist.destroy_process_group(group)
    assert communicators(registry) == 0


@pytest.mark.parametrize("registry", ["cpu:gloo,cuda:cohort"], indirect=True)
def test_megatrons_groups_keep_the_default_groups_cpu_half(registry, capfd):
    adapter = cohort.megatron.enable(parallel_state=stand_in)
    stand_in.initialize_model_parallel(gloo=False)
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=stand_in.groups["tp"])
    assert tensor.item() == 2
    assert stand_in.destroy_model_parallel().check().count("communicator", "released") == 5
    assert "Warning" not in capfd.readouterr().err
    adapter.disable()


def test_megatrons_cycles_stay_flat(registry, cohort_leaks):
    def cycle():
        stand_in.initialize_model_parallel(gloo=False)
        assert communicators(registry) == 6  # With the default group's.
        for group in stand_in.groups.values():
            cohort.torch.group_of(group).barrier()
        assert stand_in.destroy_model_parallel().check().count("communicator", "released") == 5

    adapter = cohort.megatron.enable(parallel_state=stand_in)
    cohort_leaks.repeat(cycle, 12)
    adapter.disable()
    assert "libmpi" not in Path("/proc/self/maps").read_text()
