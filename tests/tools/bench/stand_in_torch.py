"""Plays torch and torch.distributed for cohort-bench's child, with PyTorch's own signatures.

It computes sums from the members, and logs each call to CALLS/RANK.split or CALLS/RANK.plain.
FAULT makes rank 1's all-reduce "raise", "hang", "exit", be "wrong" or "freeze" its rank.
"""

import os
import signal
import sys
import time
from types import SimpleNamespace

sys.modules["torch.distributed"] = distributed = sys.modules[__name__]
__version__ = "0.0"
int32 = "int32"
cuda = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: 1,  # As on the emulated switch.
    set_device=lambda device: ["cuda:0"].index(device),
    nccl=SimpleNamespace(version=lambda: (1, 2, 3)),
)
job = SimpleNamespace()


def is_available():
    return True


is_nccl_available = is_available


def device(kind, index):
    return f"{kind}:{index}"


class Tensor:
    def __init__(self, values, start=0):
        self.values, self.start = values, start

    def __getitem__(self, where):
        return Tensor(self.values, where.start)

    def tolist(self):
        return self.values


def full(size, fill_value, *, dtype=None, device=None):
    return Tensor([fill_value] * size[0])


class TCPStore:
    def __init__(
        self, host_name, port, world_size=None, is_master=False, timeout=None, wait_for_workers=True
    ):
        assert port == (0 if is_master else 4321)
        self.port = 4321


def log(call):
    with open(job.log, "a") as file:
        print(call, file=file)


def init_process_group(
    backend, *, timeout=None, world_size=-1, rank=-1, store=None, device_id=None
):
    job.rank, job.device_id = rank, device_id
    job.log = f"{os.environ['CALLS']}/{rank}.{'split' if device_id else 'plain'}"


def new_group(ranks=None):
    if job.rank not in ranks:
        return -100
    log("make")
    return SimpleNamespace(ranks=ranks, held=os.open(os.devnull, os.O_RDONLY))


def split_group(parent_pg=None, split_ranks=None):
    assert job.device_id
    return next((new_group(ranks) for ranks in split_ranks if job.rank in ranks), None)


def all_reduce(tensor, op=None, group=None, async_op=False):
    log("queue" if async_op else "use")
    fault = os.environ.get("FAULT") if job.rank == 1 else None
    if fault == "raise":
        raise RuntimeError("connection\nreset")
    if fault == "hang":
        time.sleep(600)
    if fault == "exit":
        os._exit(1)
    if fault == "freeze":
        os.kill(os.getppid(), signal.SIGSTOP)

    def finish():
        tensor.values[tensor.start] = sum(rank + 1 for rank in group.ranks) + (fault == "wrong")

    return SimpleNamespace(wait=finish) if async_op else finish()


def destroy_process_group(group=None):
    if group is not None:
        log("destroy")
        os.close(group.held)
