"""Jobs of forked ranks on the simulator, for tests in which ranks misbehave or end.

PyTorch for the CPU has no CUDA tensors, so the traffic goes through the Cohort groups behind it.
"""

import ctypes
import itertools
import multiprocessing
import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import cohort.torch
import torch.distributed as dist

import cohort

dist.Backend.backend_capability["cohort"] = ["cuda"]
FORK = multiprocessing.get_context("fork")
_jobs = itertools.count()
_job = None


def run(main, size, limit=90, killed=()):
    """Runs main(rank) in `size` processes, all of which must succeed, or kill themselves."""
    global _job
    _job = SimpleNamespace(number=f"{os.getpid()}-{next(_jobs)}", barrier=FORK.Barrier(size))
    ranks = [FORK.Process(target=main, args=[rank]) for rank in range(size)]
    for process in ranks:
        process.start()
    end = time.monotonic() + limit
    codes = []
    for process in ranks:
        process.join(max(0, end - time.monotonic()))
        codes.append(process.exitcode)
        process.kill()
        process.join()
    assert codes == [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]


def meet():
    """Waits for all ranks, without Cohort."""
    _job.barrier.wait(60)


def store(name="store"):
    return dist.FileStore(f"{os.environ['TMPDIR']}/{_job.number}-{name}", -1)


def start(rank, size, seconds=60, meeting=None, **options):
    dist.init_process_group(
        "cohort",
        store=meeting or store(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=seconds),
        pg_options=cohort.Options(**{"backend": "nccl", "device": rank, **options}),
    )


def use(group=None):
    cohort.torch.group_of(group).barrier()


class Number:
    """An integer in the simulated GPU's memory, which the host can address."""

    def __init__(self, value, device=None):
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, self.address = ctypes.c_void_p(), ctypes.c_void_p()
        device = cohort.torch.registry().info().device if device is None else device
        assert self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
        assert self.driver.cuCtxSetCurrent(context) == 0
        assert self.driver.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(4096)) == 0
        self.cell = ctypes.c_int32.from_address(self.address.value)
        self.cell.value = value
        self.__cuda_array_interface__ = {
            "data": (self.address.value, False),
            "shape": (1,),
            "typestr": "<i4",
        }

    def sum(self, group=None):
        cohort.torch.group_of(group).all_reduce(self)
        return self

    def read(self, holding_the_gil=False):
        """As Tensor.item does: it waits for the GPU, and knows nothing of Cohort."""
        driver = ctypes.PyDLL("libcuda.so.1") if holding_the_gil else self.driver
        driver.cuStreamSynchronize(None)
        return self.cell.value
