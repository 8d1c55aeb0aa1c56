"""Lost and joining ranks, contained faults and groups between jobs, on the simulator."""

import json
import logging
import os
import signal
import time
from datetime import timedelta

import cohort.torch
import pytest
import torch.distributed as dist
from forked import FORK, Number, meet, run, start, store, use
from torch.distributed import distributed_c10d as c10d

import cohort

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
shrinks = pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this PyTorch has none")


def create(bootstrap, device, **options):
    return cohort.Registry(bootstrap, cohort.Options(backend="nccl", device=device, **options))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def total(group, value, device):
    number = Number(value, device)
    group.all_reduce(number)
    group.synchronize()
    return number.read()


def serve(ports):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports.put(server.port)
    signal.pause()


@pytest.fixture(params=["folder", "tcp"])
def open_store(request, tmp_path):
    """A function that gives a rank its way into a store that outlives all ranks."""
    if request.param == "folder":
        yield lambda: f"file://{tmp_path}/store"
        return
    # Not in this process, where its thread may hold the resolver's lock as a rank is forked.
    ports = FORK.Queue()
    server = FORK.Process(target=serve, args=[ports], daemon=True)
    server.start()
    port = ports.get(timeout=60)
    yield lambda: cohort.TorchStore(dist.TCPStore("127.0.0.1", port))
    server.kill()
    server.join()


def test_a_spare_takes_the_place_of_a_killed_rank(open_store, tmp_path, caplog):
    def main(rank):
        caplog.set_level(logging.INFO, "cohort.events")
        heard = []
        bootstrap = cohort.store_bootstrap(open_store(), rank, 5)
        options = {"spares": 1, "on_event": heard.append, "dump_folder": tmp_path}
        with create(bootstrap, rank, **options) as registry:
            if rank == 4:
                meet()
                change = registry.stand_by()
            else:
                registry.initialize(cohort.Layout(tp=2))
                assert total(registry.find("dp"), 1, rank) == 2
                meet()
                if rank == 1:
                    die()
                with pytest.raises(cohort.Error) as caught:
                    registry.new_group(range(4))
                assert caught.value.absent_ranks == (1,)
                change = registry.recover()
                assert (change.lost, change.entered, change.rebuilt) == ((1,), (4,), True)
                assert 0 < change.silence < 60 and change.report.clean
                assert {"initialize", "recover"} <= {event.name for event in heard}
            assert change.places == registry.places() == (0, 4, 2, 3)
            assert change.place == change.places.index(rank)
            assert total(registry.find("tp"), rank, rank) == (4 if change.place < 2 else 5)
        if rank != 4:
            assert any(event.ranks == (1,) and event.cause for event in heard)
            assert [record.event for record in caplog.records] == heard
            assert json.loads((tmp_path / f"dump.{rank}.json").read_text())["rank"] == rank

    run(main, 5, killed=[1])


def test_a_rank_joins_with_the_secret_and_leaves(open_store):
    def main(rank):
        address = open_store()
        if rank == 2:
            meet()
            with create(cohort.join_bootstrap(address), 2, secret="open sesame") as registry:
                assert registry.stand_by().places == (0, 1, registry.rank)
                assert total(registry.find("dp"), 1, 2) == 3
                assert registry.leave().check().forced is None
            return
        with create(
            cohort.store_bootstrap(address, rank, 2), rank, secret="open sesame"
        ) as registry:
            assert "sesame" not in repr(registry.options)
            registry.initialize(cohort.Layout())
            assert not registry.admit().rebuilt
            meet()
            while not registry.admit(cohort.Layout()).entered:
                time.sleep(0.05)
            assert total(registry.find("dp"), 1, rank) == 3
            change = registry.admit(cohort.Layout())
            assert (change.left, change.lost) == ((2,), ())
            assert total(registry.find("dp"), 1, rank) == 2

    run(main, 3)


def test_a_hook_that_raises_harms_no_call(tmp_path, caplog):
    def main(_):
        bootstrap = cohort.store_bootstrap(f"file://{tmp_path}/store", 0, 1)
        with create(bootstrap, 0, on_event=lambda _: 1 / 0) as registry:
            registry.initialize(cohort.Layout())
        assert "ZeroDivisionError" in caplog.text

    run(main, 1)


@pytest.mark.parametrize("contain_faults", [False, True])
def test_a_timeout_spares_other_groups_only_by_request(contain_faults):
    def main(rank):
        start(rank, 3, contain_faults=contain_faults)
        sound, across = dist.new_group([0, 1]), dist.new_group([0, 2])
        if rank < 2:
            assert Number(1).sum(sound).read() == 2
        if rank != 1:
            assert Number(1).sum(across).read() == 2
        meet()
        if rank == 0:
            c10d._set_pg_timeout(timedelta(seconds=0.5), across)
            with pytest.raises(dist.DistBackendError, match="not done within"):
                Number(1).sum(across).read()
            while not contain_faults and not cohort.torch.group_of(sound).stale:
                time.sleep(0.01)
        meet()
        if rank < 2 and contain_faults:
            assert Number(1).sum(sound).read() == 2
        meet()

    run(main, 3)


@shrinks
@pytest.mark.parametrize("flags", ["SHRINK_DEFAULT", "SHRINK_ABORT"])
def test_the_default_group_shrinks(flags):
    def main(rank):
        start(rank, 3, contain_faults=True)
        assert Number(1).sum().read() == 3
        meet()
        if rank == 1:
            die()
        shrunk = dist.shrink_group([1], shrink_flags=getattr(c10d, flags))
        assert shrunk is dist.group.WORLD
        assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
        assert Number(rank).sum().read() == 2
        assert cohort.torch.destroy().check().forced is None
        assert not cohort.registry.open_registries

    run(main, 3, killed=[1])


@shrinks
def test_a_subgroup_shrinks_and_the_others_go_on():
    def main(rank):
        start(rank, 4, contain_faults=True)
        pair, group = dist.new_group([0, 1]), dist.new_group([1, 2, 3])
        if rank < 2:
            use(pair)
        if rank > 0:
            use(group)
        meet()
        if rank == 2:
            die()
        if rank > 0:
            shrunk = dist.shrink_group([1], group)
            assert dist.get_process_group_ranks(shrunk) == [1, 3]
            assert Number(rank).sum(shrunk).read() == 4
        if rank < 2:
            assert Number(1).sum(pair).read() == 2
            cohort.torch.destroy_groups([pair]).check()

    run(main, 4, killed=[2])


def test_a_group_between_two_jobs_outlives_neither_and_harms_neither():
    """Ranks 0 and 1 train. Rank 2 is an engine that dies, and rank 3 is its successor."""

    def link(name, place, device):
        group, _ = c10d._new_process_group_helper(
            *(2, place, [], "cohort", store(name), name),
            backend_options=cohort.Options(backend="nccl", device=device, watch_ranks=True),
            timeout=timedelta(seconds=60),
        )
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        return group

    def main(rank):
        if rank < 2:
            start(rank, 2)
        else:
            start(0, 1, meeting=store(f"engine {rank}"), device=rank)
        assert Number(1).sum().read() == (2 if rank < 2 else 1)
        if rank in (0, 2):
            first = link("first", rank // 2, rank)
            assert Number(1).sum(first).read() == 2
        meet()
        if rank == 2:
            die()
        if rank == 0:
            with pytest.raises(dist.DistBackendError):
                Number(1).sum(first).read()
            dist.destroy_process_group(first)
        if rank in (0, 3):
            second = link("second", rank // 3, rank)
            assert Number(rank).sum(second).read() == 3
            assert cohort.torch.destroy_groups([second]).check().forced is None
        assert Number(1).sum().read() == (2 if rank < 2 else 1)
        assert cohort.torch.destroy().check().forced is None
        assert not cohort.registry.open_registries

    run(main, 4, killed=[2])
