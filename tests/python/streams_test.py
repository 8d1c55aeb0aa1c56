"""The backend's GPU paths and their flight record, with CUDA tensors on the simulator."""

import os
import pickle
import time
from datetime import timedelta

import cohort.torch
import cuda_shim
import flight
import pytest
import torch.distributed as dist
from cohort._waiting import Aside
from forked import meet, run, start
from torch.distributed import distributed_c10d as c10d

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def recording(monkeypatch):
    cuda_shim.load()
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2000")


def begin(rank, size=2, **options):
    """Gives a function that makes a tensor of one element."""
    cuda_shim.install(rank)
    start(rank, size, **options)
    return lambda value=1: cuda_shim.Tensor(value, rank)


def states(**arguments):
    return [it["state"] for it in flight.dump(**arguments)["entries"]]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_call_is_scheduled_until_the_gpu_has_run_it(asynchronous):
    def main(rank):
        make = begin(rank)
        first, second = make(), make()
        dist.all_reduce(first.tensor)
        assert first.read() == 2
        if rank == 1:
            meet()
        work = dist.all_reduce(second.tensor, async_op=asynchronous)
        if rank == 0:
            assert states() == ["completed", "scheduled"]
            assert states(onlyActive=True) == ["scheduled"]
            meet()
        if asynchronous:
            work.wait()
        assert second.read() == 2
        cohort.torch.destroy().check()
        assert states() == ["completed"] * 2

    run(main, 2)


def test_the_ring_keeps_the_latest_calls(monkeypatch):
    def main(rank):
        number = begin(rank)()
        for _ in range(10):
            dist.all_reduce(number.tensor)
        assert number.read() == 1024
        entries = flight.dump()["entries"]
        assert [(it["record_id"], it["collective_seq_id"]) for it in entries] == [(8, 9), (9, 10)]
        assert states() == ["completed"] * 2

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "2")
    run(main, 2)


def test_a_captured_call_is_not_recorded():
    def main(rank):
        number = begin(rank)()
        dist.all_reduce(number.tensor)
        number.read()
        with cuda_shim.capture():
            dist.all_reduce(number.tensor)
            dist.all_reduce(number.tensor, async_op=True).wait()
        assert states() == ["completed"]
        cohort.torch.destroy().check()

    run(main, 2)


def test_a_receive_is_recorded_while_its_pair_waits_to_be_made():
    def main(rank):
        number = begin(rank)(rank)
        if rank == 0:
            watcher = Aside(watch)
            dist.recv(number.tensor, 1)
            watcher.result()
        else:
            meet()
            dist.send(number.tensor, 0)
        assert number.read() == 1

    def watch():
        while not (entries := flight.dump()["entries"]):
            time.sleep(0.01)
        meet()
        assert (entries[0]["profiling_name"], entries[0]["state"]) == (
            "nccl:recv 0<-1",
            "scheduled",
        )

    run(main, 2)


def test_after_a_timeout_every_rank_leaves_a_file_that_names_the_absent_one(monkeypatch, tmp_path):
    def main(rank):
        make = begin(rank, 3)
        pair = dist.new_group([0, 1], group_desc="pair")
        if rank < 2:
            for _ in range(2):
                dist.all_reduce((number := make()).tensor, group=pair)
            number.read()
        meet()
        if rank == 0:
            c10d._set_pg_timeout(timedelta(seconds=0.5), pair)
            with pytest.raises(dist.DistBackendError, match="cut short"):
                dist.all_reduce(number.tensor, group=pair)
                number.read()
            cohort.torch.destroy()
            # The abort has let its kernel end, which does not make it complete.
            assert states() == ["completed", "completed", "scheduled"]
        while not os.path.exists(tmp_path / f"trace_{rank}"):
            time.sleep(0.01)
        meet()
        cohort.torch.destroy() if rank == 1 else rank and c10d._abort_process_group()

    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "trace_"))
    run(main, 3)
    stuck = pickle.loads((tmp_path / "trace_0").read_bytes())["entries"][-1]
    assert (stuck["state"], stuck["timeout_ms"]) == ("scheduled", 500)
    matched, (faulty,) = flight.analyze(tmp_path)
    assert len(matched) == 2
    assert (faulty.missing_ranks, faulty.collective_seq_id) == ({1}, 3)
    assert faulty.pg_desc.endswith(":pair")
    assert any(it["filename"] == __file__ for it in faulty.collective_frames)


@pytest.mark.parametrize("switch", [None, "0", "1"])
def test_a_fault_writes_a_file_only_if_asked(switch, monkeypatch, tmp_path):
    def main(rank):
        number = begin(rank, on_fault=lambda _: os._exit(0))()
        dist.all_reduce(number.tensor)
        number.read()
        meet()
        if rank == 0:
            c10d._set_pg_timeout(timedelta(seconds=0.2))
            dist.all_reduce(number.tensor)
            time.sleep(600)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if switch:
        monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", switch)
    if switch == "0":
        monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "trace_"))
    run(main, 2)
    files = [it.name for it in tmp_path.rglob("*") if it.is_file()]
    assert files == (["comm_lib_trace_rank_0"] if switch == "1" else [])
