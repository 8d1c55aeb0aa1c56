"""Times the way from a kill to the first good collective on every group, with one spare.

Cohort notices the loss and recovers. PyTorch notices it only by its timeout, so it is told at
once, and then aborts and remakes its world. Rebuilding is the slowest survivor's time for the rest.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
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

    bootstrap = cohort.store_bootstrap(f"file://{trial.folder}", rank, SIZE + 1)
    options = cohort.Options(backend="nccl", device=device_of(rank), spares=1)
    with cohort.Registry(bootstrap, options) as registry:
        noticed = 0
        if rank == SIZE:
            trial.kill(rank)
            registry.stand_by()
        else:
            registry.initialize(LAYOUT)
            use()
            trial.kill(rank)
            try:
                while True:
                    use()
            except cohort.Error:
                noticed = time.monotonic()
            assert registry.recover().lost == (VICTIM,)
        use()
        names = [it.name for it in registry.groups() if it.size > 1] if rank == 0 else []
        trial.results.put((noticed, time.monotonic(), names))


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
    device = torch.device("cuda", device_of(rank)) if flags.pytorch == "nccl" else "cpu"
    if flags.pytorch == "nccl":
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
    trial.results.put((noticed, time.monotonic(), []))
    dist.destroy_process_group()


def measure(side, kinds):
    """The seconds to notice and to rebuild, and the kinds of group that were used."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(folder, kinds)
        ranks = [FORK.Process(target=side, args=[it, trial], daemon=True) for it in range(SIZE + 1)]
        for process in ranks:
            process.start()
        noticed, done, names = zip(
            *(trial.results.get(timeout=120) for _ in range(SIZE)), strict=True
        )
        for process in ranks:
            process.join(60)
        return max(noticed) - trial.killed.value, max(done) - max(noticed), max(names)


def main():
    ours, theirs = [], []
    for _ in range(flags.repetitions):
        *times, kinds = measure(cohort_side, [])
        ours.append(times)
        theirs.append(measure(pytorch_side, kinds)[1])
    noticing, rebuilding = map(statistics.median, zip(*ours, strict=True))
    remaking = statistics.median(theirs)
    print(f"Cohort: {noticing:.2f} s to notice, and {rebuilding:.2f} s to rebuild")
    print(f"PyTorch {torch.__version__} on {flags.pytorch}: {remaking:.2f} s to rebuild")
    print(f"The rebuild is {remaking / rebuilding:.1f} times as fast")


main()
