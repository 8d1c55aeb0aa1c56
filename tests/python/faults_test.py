"""What a program sees of a timeout, an abort, a restart or a signal, on the simulator."""

import os
import signal
import threading
import time
from datetime import timedelta

import cohort.torch
import pytest
import torch.distributed as dist
from forked import Number, meet, run, start, store, use
from torch.distributed import distributed_c10d as c10d

import cohort

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
SOON = 30  # Far below the timeouts that it is told from.


def start_hurried(rank, seconds=0.5, **options):
    """Two ranks, connected, whose collectives may then take only a moment."""
    start(rank, 2, **options)
    assert Number(1).sum().read() == 2
    meet()
    c10d._set_pg_timeout(timedelta(seconds=seconds))


def in_thread(function):
    outcome = []

    def record():
        try:
            outcome.append(function())
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=record)
    thread.start()
    return lambda: (thread.join(), outcome[0])[1]


@pytest.mark.parametrize("holding_the_gil", [False, True])
def test_a_result_that_timed_out_is_never_read_and_a_new_world_works(holding_the_gil, caplog):
    def main(rank):
        start_hurried(rank)
        if rank == 0:
            seen = []
            with pytest.raises(dist.DistBackendError, match="cut short.*not done within 500ms"):
                seen.append(Number(1).sum().read(holding_the_gil))
            assert seen == []
        meet()
        dist.destroy_process_group()  # The error comes once.
        assert rank or "failed or was aborted" in caplog.text
        start(rank, 2, meeting=store("second"))
        assert Number(1).sum().read() == 2
        cohort.torch.destroy().check()

    run(main, 2)


def test_nor_is_it_read_when_the_programs_own_handler_aborts():
    def main(rank):
        start_hurried(rank, on_fault=lambda _: cohort.torch.registry().abort())
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="cut short"):
                Number(1).sum().read()
        meet()

    run(main, 2)


def test_without_the_alarm_it_would_be_read():
    def main(rank):
        start_hurried(rank)
        cohort.torch.group_of()._alarm = None
        cohort.torch._extension.load().excuse_all_threads()
        assert rank or Number(1).sum().read() == 1
        meet()

    run(main, 2)


def test_only_the_thread_whose_work_was_cut_short_gets_the_error():
    def main(rank):
        start_hurried(rank)
        if rank == 0:
            error = in_thread(lambda: Number(1).sum().read())()
            assert isinstance(error, dist.DistBackendError) and "cut short" in str(error)
        meet()

    run(main, 2)


def test_a_late_rank_hears_of_the_abort_before_it_can_use_the_group():
    def main(rank):
        start_hurried(rank)
        if rank == 0:
            with pytest.raises(dist.DistBackendError):
                Number(1).sum().read()
        meet()
        until = time.monotonic() + SOON
        while not cohort.torch.group_of().stale and time.monotonic() < until:
            time.sleep(0.01)
        assert "not done within" in str(cohort.torch.destroy().forced)
        assert time.monotonic() < until

    run(main, 2)


@pytest.mark.parametrize("everything", [False, True])
def test_a_destroy_that_cuts_work_short_raises_when_it_is_over(everything):
    def main(rank):
        start(rank, 2, deadline=3, collective_deadline=60)
        group = dist.new_group()
        meet()
        assert Number(1).sum(group).read() == 2
        if rank == 0:
            Number(1).sum(group)
            with pytest.raises(dist.DistBackendError, match="cut short"):
                dist.destroy_process_group(None if everything else group)
            assert group not in c10d._world.pg_map
        meet()

    run(main, 2)


def test_an_ephemeral_timeout_lasts_for_the_next_work():
    def main(rank):
        start_hurried(rank)
        c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=60))
        time.sleep(1.5 * rank)
        assert Number(1).sum().read() == 2
        cohort.torch.destroy().check()

    run(main, 2)


class AbortTorchDistributed:
    """Named as nvidia-resiliency-ext's step is."""

    def __call__(self):
        dist.destroy_process_group()


@pytest.mark.parametrize("by_restarter", [False, True])
def test_destroying_from_another_thread_frees_a_stuck_one(by_restarter):
    def main(rank):
        start_hurried(rank, seconds=600)
        destroy = AbortTorchDistributed() if by_restarter else dist.destroy_process_group
        if rank == 0:
            number = Number(1).sum()
            destroyed = in_thread(destroy)
            if by_restarter:  # It has an exception of its own for this thread.
                number.read()
            else:
                with pytest.raises(dist.DistBackendError, match="while a thread was blocked"):
                    number.read()
            assert destroyed() is None
        meet()
        if rank == 1:
            destroy()
        start(rank, 2, meeting=store("second"))
        assert Number(1).sum().read() == 2

    run(main, 2)


def test_the_restarter_waits_for_no_peer():
    def main(rank):
        start(rank, 2, seconds=600)
        use()
        if rank == 0:
            AbortTorchDistributed()()
        meet()

    run(main, 2)


WAITS = {
    "start": lambda: None,
    "first use": lambda: (group := dist.new_group()) and (lambda: use(group)),
    "barrier": lambda: use() or use,
    "destroy": lambda: use() or dist.destroy_process_group,
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("destroys", [False, True])
def test_a_signal_handler_runs_during_a_wait_and_may_end_it(wait, destroys):
    def handler(*_):
        if destroys and wait in ("first use", "barrier"):
            dist.destroy_process_group()
        raise KeyboardInterrupt

    def main(rank):
        if wait != "start":
            start(rank, 2, seconds=600)
        call = WAITS[wait]() or (lambda: start(rank, 2, seconds=600))
        meet()
        if rank == 0:
            signal.signal(signal.SIGTERM, handler)
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()
            with pytest.raises(KeyboardInterrupt):
                call()
        meet()

    run(main, 2)


def test_a_handler_that_returns_leaves_the_call_to_finish():
    def main(rank):
        start(rank, 2)
        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: meet())
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        else:
            meet()  # With the handler, which must run while rank 0 waits for this one.
        use()
        assert cohort.torch.destroy().check().forced is None

    run(main, 2)


def test_tracking_gives_up_on_a_group_that_never_ends(monkeypatch):
    def main(rank):
        dist.init_process_group("gloo", store=store(), rank=0, world_size=1)
        tracker = cohort.torch.Tracker(deadline=0.5)
        stuck, _ = dist.new_group(backend="cpu:gloo", group_desc="captured"), dist.new_group()
        shutdown = dist.ProcessGroup.shutdown
        monkeypatch.setattr(
            dist.ProcessGroup,
            "shutdown",
            lambda it: time.sleep(600) if it is stuck else shutdown(it),
        )
        report = tracker.destroy()
        assert [it.name for it in report.items if it.outcome == "stranded"] == ["captured"]
        assert "CUDA graph" in str(report) and report.count(outcome="released") == 1
        dist.destroy_process_group()

    run(main, 1)
