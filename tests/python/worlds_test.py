"""Starting and ending under any launcher, store and numbering, on the simulator."""

import atexit
import gc
import os
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import cohort.megatron
import cohort.torch
import pytest
import stand_in
import torch
import torch.distributed as dist
from forked import FORK, Number, meet, run, start, store, use
from torch.distributed import distributed_c10d as c10d

import cohort

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NCCL = {"backend": "nccl"}


def tcp_store(rank, host, ports):
    if rank != host:
        meet()
        return dist.TCPStore("127.0.0.1", ports.value)
    made = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports.value = made.port
    meet()
    return made


@pytest.mark.parametrize("make", [dist.HashStore, lambda: dist.TCPStore("127.0.0.1", 0, 1, True)])
def test_reading_a_store_never_waits_for_a_key(make):
    class Impatient:
        def __init__(self, inner):
            self.set, self.compare_set, self.delete_key = (
                inner.set,
                inner.compare_set,
                inner.delete_key,
            )

    def main(_):
        inner = make()
        keys, adapter = inner.num_keys(), cohort.TorchStore(Impatient(inner))
        adapter.set("key", b"\0value")
        assert adapter.get("key") == b"\0value"
        adapter.delete("key")
        assert adapter.get("key") is None and inner.num_keys() == keys

    run(main, 1)


@pytest.mark.parametrize("host", [0, 2])
def test_the_stores_host_leaves_last_and_nobody_prints(host, capfd):
    ports = FORK.Value("i")

    def main(rank):
        if rank == 1:  # Slow in the last step, when it has yet to take its keys out of the store.
            close = cohort.Registry.close
            cohort.Registry.close = lambda self: time.sleep(1) or close(self)
        gc.disable()
        start(rank, 3, meeting=tcp_store(rank, host, ports))
        use(dist.new_group())
        assert cohort.torch.destroy().check().forced is None
        assert not cohort._hosting._serves(ports.value)  # The port is free for the next world.

    run(main, 3)
    assert capfd.readouterr().err == ""


def test_a_host_that_exits_without_a_destroy_makes_nobody_print(capfd):
    ports = FORK.Value("i")

    def main(rank):
        start(rank, 2, meeting=tcp_store(rank, 0, ports))
        use()
        meet()
        atexit._run_exitfuncs() if rank == 0 else time.sleep(3)

    run(main, 2)
    assert capfd.readouterr().err == ""


def test_ranks_need_not_agree_on_pytorchs_names():
    def main(rank):
        start(rank, 3)
        if rank < 2:  # From here on, these two hash their groups' names differently.
            use(dist.new_group([0, 1], use_local_synchronization=True))
        for _ in range(3):
            use(dist.new_group([0, 1, 2], use_local_synchronization=True))
        dist.destroy_process_group()
        assert not cohort.registry.open_registries

    run(main, 3, limit=40)


def test_naming_a_group_and_ending_an_unused_one_take_no_message():
    def main(rank):
        start(rank, 2)
        rounds = cohort.torch.registry().info().rounds
        cohort.torch.destroy_groups([dist.new_group() for _ in range(20)]).check()
        assert cohort.torch.registry().info().rounds == rounds

    run(main, 2)


@pytest.mark.parametrize(
    ("source", "devices"), [("device_id", [5, 4]), ("current", [7, 6]), ("node", [0, 1])]
)
def test_the_device_follows(source, devices, monkeypatch):
    def main(rank):
        monkeypatch.delenv("LOCAL_RANK", raising=False)
        torch.cuda.is_initialized = lambda: source != "node"
        torch.cuda.current_device = lambda: 7 - rank
        torch.cuda.device_count = torch.accelerator.device_count = lambda: 8
        torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
        given = torch.device("cuda", 5 - rank) if source == "device_id" else None
        dist.init_process_group("cohort", store=store(), rank=rank, world_size=2, device_id=given)
        assert cohort.torch.registry().info().device == devices[rank]

    run(main, 2)


def test_ranks_on_one_gpu_are_told_where_that_came_from():
    def main(rank):
        torch.cuda.is_initialized, torch.cuda.current_device = (lambda: True), (lambda: 0)
        with pytest.raises(cohort.Error, match="a device of its own.*call torch.cuda.set_device"):
            start(rank, 2, device=None)
        assert not cohort.registry.open_registries

    run(main, 2)


def test_a_group_is_read_in_the_numbering_of_the_world_that_asked():
    def main(rank):
        dist.init_process_group("gloo", store=store(), rank=rank, world_size=3)
        side, _ = c10d._new_process_group_helper(
            *(3, 2 - rank, [], "cohort", store("side"), "side"),
            backend_options=cohort.Options(device=rank, **NCCL),
            timeout=timedelta(seconds=60),
        )
        c10d._world.pg_group_ranks[side] = {it: it for it in range(3)}
        pair = dist.new_group([0, 1], backend="cohort")
        for group, root in (side, 2), (pair, 0):
            if group is side or rank < 2:
                number = Number(rank)
                cohort.torch.group_of(group).broadcast(number, 0)
                assert number.read() == root
        cohort.torch.destroy().check()
        assert not cohort.registry.open_registries

    run(main, 3)


def test_a_group_may_have_its_ranks_in_any_order():
    def main(rank):
        start(rank, 2)
        backwards = dist.group.WORLD.split_group([1, 0], group_name="backwards")
        assert cohort.torch.group_of(backwards).rank == backwards.rank()
        number = Number(rank)
        cohort.torch.group_of(backwards).broadcast(number, 0)
        assert number.read() == (rank if backwards.rank() == 0 else 1 - rank)

    run(main, 2)


@pytest.mark.parametrize("way", ["exit", "destroy", "report", "close"])
def test_a_forked_child_leaves_quietly_and_harms_nothing(way, capfd):
    def leave():
        with cohort.torch.Tracker(), cohort.torch.registry():
            {
                "exit": sys.exit,
                "destroy": dist.destroy_process_group,
                "report": lambda: cohort.torch.destroy().check(),
                "close": lambda: cohort.torch.registry().close().check(),
            }[way]()

    def main(rank):
        start(rank, 2)
        group = dist.new_group()
        use(group)
        child = FORK.Process(target=leave)
        child.start()
        child.join()
        assert child.exitcode == 0
        use(group)
        assert cohort.torch.destroy().check().forced is None

    run(main, 2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("symm", "kind"), [(False, "buffer"), (True, "window")])
def test_memory_pools_and_raw_handles_are_in_the_ledger(symm, kind):
    def main(rank):
        start(rank, 2)
        group, registry = dist.new_group(), cohort.torch.registry()
        backend = group._get_backend(torch.device("cuda"))
        assert backend._comm_ptr() == cohort.torch.group_of(group).nccl()
        memory = registry.allocate_symmetric(cohort.torch.group_of(), 4096)
        segments = [{"address": memory.local, "total_size": memory.size}]
        pool = SimpleNamespace(id=(0, 1), snapshot=lambda: segments)
        backend.register_mem_pool(pool, symm=symm)
        backend.deregister_mem_pool(pool)
        assert registry.inventory().count(kind) == 0
        for _ in range(2):
            backend.register_mem_pool(pool, symm=symm)
        assert cohort.torch.destroy_groups([group]).check().count(kind, "released") == 1
        with pytest.raises(AttributeError, match="leave this group on PyTorch's NCCL backend"):
            backend._group_start()

    run(main, 2)


def megatron(rank, **settings):
    dist.init_process_group("gloo", store=store(), rank=rank, world_size=4)
    enable(rank, **settings)


def enable(rank, sharing="lanes", keep_idle=0, **settings):
    options = cohort.Options(device=rank, sharing=sharing, keep_idle=keep_idle, **NCCL)
    cohort.megatron.enable(options=options, parallel_state=stand_in, **settings)


def test_on_demand_a_cycle_pays_only_for_what_it_uses():
    def main(rank):
        megatron(rank, on_demand=True)
        for _ in range(3):
            stand_in.initialize_model_parallel(gloo=False)
            made = len(stand_in.groups)
            assert Number(1).sum(stand_in.groups["tp"]).read() == 2
            report = stand_in.destroy_model_parallel().check()
            assert (report.count("group", "released"), report.count("communicator")) == (made, 1)
            assert report.count("communicator", "releasing") == 1
        assert cohort.torch.destroy().check().forced is None

    os.environ["SIM_TEARDOWN_MS"] = "500"
    try:
        run(main, 4)
    finally:
        del os.environ["SIM_TEARDOWN_MS"]


@pytest.mark.parametrize("on_demand", [False, True])
def test_kept_cycles_use_one_communicator_again_and_again(on_demand):
    def main(rank):
        megatron(rank, on_demand=on_demand, keep_idle=32)
        handles = set()
        for _ in range(3):
            stand_in.initialize_model_parallel(gloo=False)
            assert Number(1).sum(stand_in.groups["tp"]).read() == 2
            group = cohort.torch.group_of(stand_in.groups["tp"])
            handles.add(group.nccl())
            report = stand_in.destroy_model_parallel().check()
            assert group.stale and report.count("communicator", "idle") >= 1
            assert report.count("communicator", "idle") == report.count("communicator")
        assert len(handles) == 1
        report = cohort.torch.destroy().check()
        assert report.forced is None and report.count("communicator", "released") >= 1
        assert not cohort.registry.open_registries

    run(main, 4)


def test_a_second_enable_takes_effect_or_says_why_not():
    def cycle():
        stand_in.initialize_model_parallel(gloo=False)
        return stand_in.destroy_model_parallel().check().count("communicator", "released")

    def main(rank):
        megatron(rank)
        shared = cycle()
        enable(rank, "all")
        assert cycle() < shared
        dist.new_group([0, 1], backend="cohort")
        enable(rank, "none")
        with pytest.warns(RuntimeWarning, match="still alive"):
            assert cycle() < shared

    run(main, 4)


def test_chosen_groups_stay_off_cohort_and_are_tracked():
    def main(rank):
        megatron(rank, keep_nccl=["tp", "PIPELINE_MODEL_PARALLEL_GROUP"], on_demand=True)
        stand_in.initialize_model_parallel(gloo=False)
        others = {it for it, group in stand_in.groups.items() if dist.get_backend(group) == "gloo"}
        assert others == {"tp", "pp"}
        assert stand_in.destroy_model_parallel().check().count("torch-group", "released") == 2
        with pytest.raises(cohort.Error, match="'tq'; give"):
            enable(rank, keep_nccl=["tq"])

    run(main, 4)
