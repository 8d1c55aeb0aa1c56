"""The stores and the bootstrap from the environment, under torchrun on the simulator."""

import os

import pytest
import torch.distributed as dist

import cohort

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def cycle(bootstrap):
    for _ in range(2):  # A recipe serves any number of registries.
        with cohort.Registry(bootstrap, cohort.Options(deadline=60)) as registry:
            assert (registry.rank, registry.size) == (RANK, SIZE)
            registry.initialize(cohort.Layout(tp=2))
            registry.find("tp").barrier()
            registry.destroy().check()


def test_the_environment_is_enough():
    launch = cohort.environment_bootstrap()
    assert (launch.rank, launch.size, launch.local_rank) == (RANK, SIZE, RANK)
    cycle(launch)


def test_a_folder_by_its_address():
    cycle(cohort.store_bootstrap(f"file://{os.environ['TMPDIR']}/store", RANK, SIZE))


def test_the_agents_tcp_store():
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    cycle(cohort.store_bootstrap(cohort.TorchStore(store), RANK, SIZE))


def test_a_password_is_not_shown():
    assert "hunter2" not in repr(cohort.store_bootstrap("redis://:hunter2@127.0.0.1", 0, 1))
    for address in ("redis://:hunter2@127.0.0.1:port", "redis://:hunter2\0@127.0.0.1"):
        with pytest.raises(cohort.Error, match="the store's address") as caught:
            cohort.store_bootstrap(address, 0, 1)
        assert "hunter2" not in str(caught.value)


def test_several_nodes_are_told_what_to_set(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with pytest.raises(cohort.Error, match="set COHORT_STORE"):
        cohort.environment_bootstrap()
