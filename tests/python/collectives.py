"""Every collective of torch.distributed, on any backend and device.

A case returns what it got and what it should have. Values are small whole numbers, so sums are
exact in any order and in every type.
"""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

CASES = []


def case(function):
    CASES.append(function)
    return function


class Setting:
    def __init__(self, group, device, asynchronous):
        self.group, self.device, self.asynchronous = group, torch.device(device), asynchronous
        self.rank, self.size = group.rank(), group.size()
        self.ranks = range(self.size)
        self.last = dist.get_global_rank(group, self.size - 1)

    def data(self, rank, count=6, dtype=torch.float32):
        return ((torch.arange(count, device=self.device) + 2 * rank) % 3 + 1 + rank % 2).to(dtype)

    def everyones(self, count=6, dtype=torch.float32):
        return torch.stack([self.data(rank, count, dtype) for rank in self.ranks])

    def empty(self, *shape):
        return torch.full(shape, -1.0, device=self.device)

    def run(self, collective, *arguments, **keywords):
        work = collective(*arguments, group=self.group, async_op=self.asynchronous, **keywords)
        if self.asynchronous:
            work.wait()


@case
def all_reduce_operations(s):
    every = s.everyones()
    wanted = {
        ReduceOp.SUM: every.sum(0),
        ReduceOp.PRODUCT: every.prod(0),
        ReduceOp.MIN: every.amin(0),
        ReduceOp.MAX: every.amax(0),
        ReduceOp.AVG: every.mean(0),
        dist._make_nccl_premul_sum(0.5): every.sum(0) / 2,
    }
    got = [s.data(s.rank) for _ in wanted]
    for tensor, operation in zip(got, wanted, strict=True):
        s.run(dist.all_reduce, tensor, operation)
    return got, list(wanted.values())


@case
def all_reduce_types(s):
    types = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16]
    types += [torch.float64, torch.complex64, torch.bool]
    got = [s.data(s.rank, dtype=dtype) for dtype in types]
    for tensor in got:
        s.run(dist.all_reduce, tensor)
    return got, [s.everyones().sum(0).to(dtype) for dtype in types]


@case
def all_reduce_shapes(s):
    shapes = [
        lambda data: data[0].clone(),
        lambda data: data[:0],
        lambda data: data[5:],
        lambda data: data.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    ]
    got = [shape(s.data(s.rank, 24)) for shape in shapes]
    for tensor in got:
        s.run(dist.all_reduce, tensor)
    return got, [shape(s.everyones(24).sum(0)) for shape in shapes]


@case
def broadcast(s):
    tensor = s.data(s.rank)
    s.run(dist.broadcast, tensor, s.last)
    return [tensor], [s.data(s.size - 1)]


@case
def reduce(s):
    tensor = s.data(s.rank)
    s.run(dist.reduce, tensor, s.last)
    return [tensor], [s.everyones().sum(0) if s.rank == s.size - 1 else s.data(s.rank)]


@case
def all_gather_list(s):
    even, uneven = [s.empty(6) for _ in s.ranks], [s.empty(rank + 1) for rank in s.ranks]
    s.run(dist.all_gather, even, s.data(s.rank))
    s.run(dist.all_gather, uneven, s.data(s.rank, s.rank + 1))
    return even + uneven, [*s.everyones(), *(s.data(rank, rank + 1) for rank in s.ranks)]


@case
def all_gather_tensor(s):
    apart, in_place = s.empty(s.size * 6), s.empty(s.size, 6)
    s.run(dist.all_gather_into_tensor, apart, s.data(s.rank))
    in_place[s.rank] = s.data(s.rank)
    s.run(dist.all_gather_into_tensor, in_place.view(-1), in_place[s.rank])
    return [apart, in_place], [s.everyones().flatten(), s.everyones()]


@case
def reduce_scatter_list(s):
    even, uneven = s.empty(2), s.empty(s.rank + 1)
    s.run(dist.reduce_scatter, even, list(s.data(s.rank, 2 * s.size).chunk(s.size)))
    s.run(dist.reduce_scatter, uneven, [s.data(s.rank, rank + 1) for rank in s.ranks])
    wanted = s.everyones(2 * s.size).sum(0).chunk(s.size)[s.rank]
    return [even, uneven], [wanted, s.everyones(s.rank + 1).sum(0)]


@case
def reduce_scatter_tensor(s):
    apart, whole = s.empty(2), s.data(s.rank, 2 * s.size)
    s.run(dist.reduce_scatter_tensor, apart, whole, ReduceOp.AVG)
    in_place = whole.chunk(s.size)[s.rank]
    s.run(dist.reduce_scatter_tensor, in_place, whole)
    wanted = s.everyones(2 * s.size).sum(0).chunk(s.size)[s.rank]
    return [apart, in_place], [wanted / s.size, wanted]


@case
def coalesced(s):
    counts = (2, 5)
    sums = [s.data(s.rank, count) for count in counts]
    wholes = [s.empty(count * s.size) for count in counts]
    shards = [s.empty(count) for count in counts]
    for issue in (
        lambda i: dist.all_reduce(sums[i], group=s.group),
        lambda i: dist.all_gather_into_tensor(wholes[i], s.data(s.rank, counts[i]), s.group),
        lambda i: dist.reduce_scatter_tensor(shards[i], wholes[i], group=s.group),
    ):
        with dist._coalescing_manager(s.group, async_ops=s.asynchronous) as manager:
            issue(0)
            issue(1)
        manager.wait()
    wanted = [s.everyones(count).sum(0) for count in counts]
    wanted += [s.everyones(count).flatten() for count in counts]
    return sums + wholes + shards, wanted + [s.data(s.rank, count) * s.size for count in counts]


@case
def all_to_all(s):
    even, listed = s.empty(2 * s.size), [s.empty(2) for _ in s.ranks]
    s.run(dist.all_to_all_single, even, s.data(s.rank, 2 * s.size))
    s.run(dist.all_to_all, listed, list(s.data(s.rank, 2 * s.size).chunk(s.size)))
    wanted = s.everyones(2 * s.size)[:, 2 * s.rank : 2 * s.rank + 2]
    # Each rank sends member i that many rows, so the first gets nothing.
    rows = torch.cat([s.data(s.rank + rank, 2 * rank) for rank in s.ranks]).view(-1, 2)
    uneven = s.empty(s.rank * s.size, 2)
    s.run(dist.all_to_all_single, uneven, rows, [s.rank] * s.size, list(s.ranks))
    from_each = torch.cat([s.data(s.rank + rank, 2 * s.rank) for rank in s.ranks]).view(-1, 2)
    return [even, *listed, uneven], [wanted.flatten(), *wanted, from_each]


@case
def gather_and_scatter(s):
    is_root = s.rank == s.size - 1
    gathered, piece = [s.empty(6) for _ in s.ranks] if is_root else None, s.empty(6)
    s.run(dist.gather, s.data(s.rank), gathered, s.last)
    s.run(dist.scatter, piece, [2 * it for it in gathered] if is_root else None, s.last)
    return [piece], [2 * s.data(s.rank)]


@case
def send_and_receive(s):
    """Between the first and the last member, without the others."""
    if s.rank not in (0, s.size - 1):
        return [], []
    peer, tensor = s.size - 1 - s.rank, s.empty(6)
    send, receive = (dist.isend, dist.irecv) if s.asynchronous else (dist.send, dist.recv)
    steps = [
        lambda: send(s.data(s.rank), group=s.group, group_dst=peer),
        lambda: receive(tensor, group=s.group, group_src=peer),
    ]
    works = [step() for step in (steps if s.rank == 0 else reversed(steps))]
    for work in works if s.asynchronous else ():
        work.wait()
    return [tensor], [s.data(peer)]


@case
def batched_ring(s):
    """All send first, and more than any transport buffers."""
    count = 1 << 20
    after, before, tensor = (s.rank + 1) % s.size, (s.rank - 1) % s.size, s.empty(count)
    operations = [
        dist.P2POp(dist.isend, s.data(s.rank, count), group=s.group, group_peer=after),
        dist.P2POp(dist.irecv, tensor, group=s.group, group_peer=before),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return [tensor], [s.data(before, count)]


@case
def futures(s):
    work = dist.all_reduce(s.data(s.rank), group=s.group, async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2).wait()
    traced = functional.wait_tensor(functional.all_reduce(s.data(s.rank), "sum", s.group))
    return [doubled, traced], [2 * s.everyones().sum(0), s.everyones().sum(0)]


@case
def barrier_and_objects(s):
    s.run(dist.barrier)
    names = [None] * s.size
    dist.all_gather_object(names, "x" * s.rank, group=s.group)
    return [torch.tensor([len(name) for name in names])], [torch.arange(s.size)]


def check(function, group, device, asynchronous):
    """Runs a case, compares it with what it should give, and returns what it gave."""
    got, wanted = function(Setting(group, device, asynchronous))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    return got
