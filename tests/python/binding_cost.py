"""The host time of an all_reduce through a Python ProcessGroup and through the C++ backend.

Both reach the same one-member host group, which has nothing to do. The Python side is the least
that could work: no streams, events or checks.
"""

import ctypes
import timeit

import cohort.torch
import torch
import torch.distributed as dist

from cohort import _native


class PythonGroup(dist.ProcessGroup):
    def __init__(self, group):
        super().__init__(0, 1)
        self.group = ctypes.c_void_p(group._address)
        self.call = _native._functions["all_reduce"]

    def allreduce(self, tensors, options):
        address = tensors[0].data_ptr()
        assert not self.call(self.group, address, address, tensors[0].numel(), 8, 0, None)
        future = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)


def microseconds(call):
    return min(timeit.repeat(call, number=2000, repeat=30)) / 2000 * 1e6


dist.init_process_group("cpu:cohort", store=dist.HashStore(), rank=0, world_size=1)
tensors, options = [torch.ones(8)], dist.AllreduceOptions()
for name, group in ("C++", dist.group.WORLD), ("Python", PythonGroup(cohort.torch.group_of())):
    # Through the base class, as DDP's reducer and the functional collectives call it.
    cost = microseconds(lambda g=group: dist.ProcessGroup.allreduce(g, tensors, options).wait())
    print(f"{name}: {cost:.1f} us a call")
dist.destroy_process_group()
