"""Times the way from a kill to the first good collective on every group, with one spare.

Cohort notices the loss and recovers. PyTorch notices it only by its timeout, so it is told at
once, and then aborts and remakes its world. Noticing lasts until the last survivor has heard of the
loss, and rebuilding from then until the last is done. The emulated switch has room for --ranks=4.
"""

import argparse
import contextlib
import multiprocessing
import os
import queue
import signal
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import cohort

FORK = multiprocessing.get_context("fork")
VICTIM = 1
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, choices=[4, 8], default=8)
parser.add_argument("--repetitions", type=int, default=3)
parser.add_argument("--share_gpu", action="store_true", help="all ranks on GPU 0, over sockets")
parser.add_argument("--pytorch", choices=["nccl", "gloo"], default="nccl", help="its backend")
flags = parser.parse_args()
SIZE = flags.ranks
LAYOUT = cohort.Layout(tp=2, pp=2, etp=1, ep=SIZE // 4)


class Trial:
    """What the processes of one run share. The monotonic clock is the machine's."""

    def __init__(self, folder, kinds):
        self.folder, self.kinds = folder, kinds
        self.ready, self.results, self.killed = (
            FORK.Barrier(SIZE + 1),
            FORK.Queue(),
            FORK.Value("d"),
        )

    def kill(self, rank):
        self.ready.wait()
        if rank == VICTIM:
            self.killed.value = time.monotonic()
            os.kill(os.getpid(), signal.SIGKILL)


def device_of(rank):
    os.environ["LOCAL_RANK"] = str(rank)  # For the emulated switch.
    if not flags.share_gpu:
        return rank
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return 0


def cohort_side(rank, trial):
    def use():
        for group in registry.groups():
            if group.size > 1:
                group.barrier()
                group.synchronize()

    def hear(event):
        if event.name == "lost":
            heard.append(time.monotonic() - (time.time() - event.time))

    def communicators():
        return {(it.name, it.made_in) for it in registry.inventory().items if it.made_in}

    bootstrap = cohort.store_bootstrap(f"file://{trial.folder}", rank, SIZE + 1)
    heard = []
    options = cohort.Options(backend="nccl", device=device_of(rank), spares=1, on_event=hear)
    with cohort.Registry(bootstrap, options) as registry:
        before = set()
        if rank == SIZE:
            trial.kill(rank)
            registry.stand_by()
        else:
            registry.initialize(LAYOUT)
            use()
            before = communicators()
            trial.kill(rank)
            with contextlib.suppress(cohort.Error):
                while True:
                    use()
            assert registry.recover().lost == (VICTIM,)
        use()
        done = time.monotonic()
        names = [it.name for it in registry.groups() if it.size > 1] if rank == 0 else []
        kept = len(before & communicators())
        registry.close()  # Every event has been told by then.
        trial.results.put((heard[0], done, kept, names))


def pytorch_side(rank, trial):
    def make_and_use(name):
        store = dist.FileStore(f"{trial.folder}/{name}", -1)
        dist.init_process_group(flags.pytorch, store=store, rank=place, world_size=SIZE)
        mine = [dist.new_group(ranks) for ranks in lists]
        for group, ranks in zip(mine, lists, strict=True):
            if place in ranks:
                number = torch.ones(1, device=device)
                dist.all_reduce(number, group=group)
                assert number.item() == len(ranks)

    place = VICTIM if rank == SIZE else rank
    kinds = [{LAYOUT.members(kind, it, SIZE) for it in range(SIZE)} for kind in trial.kinds]
    lists = [sorted(ranks) for kind in kinds for ranks in sorted(kind) if len(ranks) > 1]
    device = "cpu"
    if flags.pytorch == "nccl":
        device = torch.device("cuda", device_of(rank) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.ones(1, device=device)  # The spare has its GPU open too.
    if rank < SIZE:
        make_and_use("before")
    trial.kill(rank)
    while not trial.killed.value:
        time.sleep(0.001)
    noticed = time.monotonic()
    if rank < SIZE:
        c10d._abort_process_group()
    make_and_use("after")
    trial.results.put((noticed, time.monotonic(), 0, []))
    time.sleep(60)  # Until it is killed: peers may still be in their last collective.


def collect(trial, ranks):
    """One result from each rank but the victim. It gives up as soon as another has died."""
    results, until = [], time.monotonic() + 120
    while len(results) < SIZE:
        ended = {rank: it.exitcode for rank, it in enumerate(ranks) if it.exitcode}
        if ended not in ({}, {VICTIM: -signal.SIGKILL}) or time.monotonic() > until:
            sys.exit(f"{len(results)} of {SIZE} ranks finished; these ended: {ended}")
        with contextlib.suppress(queue.Empty):
            results.append(trial.results.get(timeout=0.2))
    return results


def measure(side, kinds):
    """The seconds to notice and to rebuild, the handles kept, and the kinds of group used."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(folder, kinds)
        ranks = [FORK.Process(target=side, args=[it, trial], daemon=True) for it in range(SIZE + 1)]
        for process in ranks:
            process.start()
        try:
            noticed, done, kept, names = zip(*collect(trial, ranks), strict=True)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return max(noticed) - trial.killed.value, max(done) - max(noticed), sum(kept), max(names)


def main():
    ours, theirs = [], []
    for _ in range(flags.repetitions):
        *times, kinds = measure(cohort_side, [])
        ours.append(times)
        theirs.append(measure(pytorch_side, kinds)[1])
    whole = statistics.median(it[0] + it[1] for it in ours)
    noticing, rebuilding, kept = map(statistics.median, zip(*ours, strict=True))
    remaking = statistics.median(theirs)
    print(f"Cohort: {noticing:.2f} s to notice, and {rebuilding:.2f} s to rebuild")
    print(f"That is {whole:.2f} s in all, and the ranks kept {kept:g} of their NCCL handles")
    print(f"PyTorch {torch.__version__} on {flags.pytorch}: {remaking:.2f} s to rebuild")
    print(f"The rebuild is {remaking / rebuilding:.1f} times as fast")


main()
