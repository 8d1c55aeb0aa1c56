"""Every operation, type and reduction, with seeded shapes and strides, against two references.

One is arithmetic on all members' data, which each rank makes from the seed. The other is a backend
of PyTorch's, wherever it takes the case. Values are such that every result is exact.
"""

import itertools
import random

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
TYPES = [*FP8, *FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]
SHAPES = [(), (0,), (1,), (7,), (3, 0, 2), (3, 5), (1, 4, 1), (2, 3, 1, 5), (2, 3, 4, 5), (4099,)]
PLAIN = ["SUM", "PRODUCT", "MIN", "MAX", "AVG"]
FACTORS = ["float factor", "tensor factor"]


def reductions_of(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG", *FACTORS]
    return PLAIN + FACTORS if dtype in FLOATS else PLAIN[:4] if dtype == torch.bool else PLAIN


class Case:
    """What all members agree on, and this rank's way of laying tensors out, which is its own."""

    def __init__(self, seed, group, device, dtype, reduction, odd_strides):
        self.seed, self.group, self.device = seed, group, device
        self.dtype, self.reduction, self.odd_strides = dtype, reduction, odd_strides
        self.rank, self.size = group.rank(), group.size()
        self.ranks = range(self.size)
        shared, self.own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        self.shape = shared.choice(SHAPES)
        self.root, self.asynchronous = shared.randrange(self.size), shared.random() < 0.5
        self.wide = torch.complex128 if dtype.is_complex else torch.float64

    def data(self, rank, piece=0):
        """In a type in which the CPU can do arithmetic."""
        generator = torch.Generator().manual_seed(self.seed * 10_000 + rank * 100 + piece)
        low, high = (0, 2) if self.dtype == torch.bool else (-self.dtype.is_signed, 3)
        real, imaginary = torch.randint(low, high, (2, *self.shape), generator=generator).double()
        return torch.complex(real, imaginary) if self.dtype.is_complex else real

    def tensor(self, values=None, *, gaps=True):
        """On the device. Without values, a place for a result."""
        values = torch.full(self.shape, 3.0, dtype=self.wide) if values is None else values
        made = values.to(self.dtype, copy=True).to(self.device)
        if not self.odd_strides or made.dim() == 0:
            return made
        order = self.own.sample(range(made.dim()), made.dim())
        step = self.own.choice([1, 2]) if gaps else 1
        room = torch.empty(made.numel() * step + 1, dtype=self.dtype, device=self.device)
        shuffled = room[1::step][: made.numel()].view([made.size(it) for it in order])
        return shuffled.permute([order.index(it) for it in range(made.dim())]).copy_(made)

    def operation(self):
        if self.reduction not in FACTORS:
            return getattr(ReduceOp, self.reduction)
        factor = 2.0 ** (self.rank % 3 - 1)
        if self.reduction == "tensor factor":
            factor = torch.tensor([factor], dtype=self.dtype.to_real(), device=self.device)
        return dist._make_nccl_premul_sum(factor)

    def reduced(self, piece=0):
        every = torch.stack([self.data(rank, piece) for rank in self.ranks])
        if self.reduction in FACTORS:
            return sum(it * 2.0 ** (rank % 3 - 1) for rank, it in enumerate(every))
        name = {"PRODUCT": "prod", "MIN": "amin", "MAX": "amax", "AVG": "mean"}
        return getattr(every, name.get(self.reduction, "sum"))(0)

    def joined(self, pieces):
        return torch.cat([torch.atleast_1d(it) for it in pieces])

    def run(self, function, *arguments, **keywords):
        work = function(*arguments, group=self.group, async_op=self.asynchronous, **keywords)
        if self.asynchronous:
            work.wait()


# Each gives pairs of a tensor and what it should hold. Inputs are among them.


def all_reduce(c):
    tensor = c.tensor(c.data(c.rank), gaps=False)
    c.run(dist.all_reduce, tensor, c.operation())
    return [(tensor, c.reduced())]


def reduce(c):
    tensor = c.tensor(c.data(c.rank), gaps=False)
    c.run(dist.reduce, tensor, op=c.operation(), group_dst=c.root)
    # PyTorch's backends may use the others' tensors as scratch.
    return [(tensor, c.reduced())] if c.rank == c.root else []


def reduce_scatter(c):
    given = [c.data(c.rank, it) for it in c.ranks]
    inputs, output = list(map(c.tensor, given)), c.tensor()
    c.run(dist.reduce_scatter, output, inputs, c.operation())
    return [(output, c.reduced(c.rank)), *zip(inputs, given, strict=True)]


def reduce_scatter_tensor(c):
    given, wanted = c.joined(c.data(c.rank, it) for it in c.ranks), c.joined([c.reduced(c.rank)])
    source, output = c.tensor(given), c.tensor(wanted * 0 + 3)
    c.run(dist.reduce_scatter_tensor, output, source, c.operation())
    return [(output, wanted), (source, given)]


def broadcast(c):
    tensor = c.tensor(c.data(c.rank), gaps=False)
    c.run(dist.broadcast, tensor, group_src=c.root)
    return [(tensor, c.data(c.root))]


def all_gather(c):
    outputs = [c.tensor() for _ in c.ranks]
    c.run(dist.all_gather, outputs, c.tensor(c.data(c.rank)))
    return [(outputs[it], c.data(it)) for it in c.ranks]


def all_gather_into_tensor(c):
    wanted = c.joined(map(c.data, c.ranks))
    output = c.tensor(wanted * 0 + 3)
    c.run(dist.all_gather_into_tensor, output, c.tensor(c.joined([c.data(c.rank)])))
    return [(output, wanted)]


def gather(c):
    outputs = [c.tensor() for _ in c.ranks] if c.rank == c.root else None
    c.run(dist.gather, c.tensor(c.data(c.rank)), outputs, group_dst=c.root)
    return [(tensor, c.data(it)) for it, tensor in enumerate(outputs or ())]


def scatter(c):
    inputs = [c.tensor(c.data(c.root, it)) for it in c.ranks] if c.rank == c.root else None
    output = c.tensor()
    c.run(dist.scatter, output, inputs, group_src=c.root)
    return [(output, c.data(c.root, c.rank))]


def all_to_all(c):
    outputs = [c.tensor() for _ in c.ranks]
    c.run(dist.all_to_all, outputs, [c.tensor(c.data(c.rank, it)) for it in c.ranks])
    return [(outputs[it], c.data(it, c.rank)) for it in c.ranks]


def all_to_all_single(c):
    wanted = c.joined(c.data(it, c.rank) for it in c.ranks)
    output, source = c.tensor(wanted * 0 + 3), c.joined(c.data(c.rank, it) for it in c.ranks)
    c.run(dist.all_to_all_single, output, c.tensor(source))
    return [(output, wanted)]


def send_and_receive(c):
    output, peer = c.tensor(), c.rank ^ 1
    if peer >= c.size:
        return []
    steps = [
        lambda: dist.send(c.tensor(c.data(c.rank)), group=c.group, group_dst=peer),
        lambda: dist.recv(output, group=c.group, group_src=peer),
    ]
    for step in reversed(steps) if c.rank % 2 else steps:
        step()
    return [(output, c.data(peer))]


def batched_ring(c):
    output, after, before = c.tensor(), (c.rank + 1) % c.size, (c.rank - 1) % c.size
    sent = dist.P2POp(dist.isend, c.tensor(c.data(c.rank)), group=c.group, group_peer=after)
    received = dist.P2POp(dist.irecv, output, group=c.group, group_peer=before)
    for work in dist.batch_isend_irecv([sent, received]):
        work.wait()
    return [(output, c.data(before))]


REDUCING = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]
MOVING = [broadcast, all_gather, all_gather_into_tensor, gather, scatter, all_to_all]
MOVING += [all_to_all_single, send_and_receive, batched_ring]


def takes(reference, operation, case):
    """Whether PyTorch's backend has the case, in every version that Cohort supports."""
    dtype, reduction = case.dtype, case.reduction
    if dist.get_backend(reference) == "gloo":
        plain = dtype in FLOATS + INTEGERS and reduction in (None, *PLAIN[:4])
        return plain and operation is not all_to_all and 0 not in case.shape
    # It passes NCCL a factor of the wrong width for bfloat16.
    return not dtype.is_complex and not (dtype == torch.bfloat16 and reduction in FACTORS)


def check(operation, group, device, reference=None, seed=1):
    """Gives how many cases ran, and how many of them on the reference too."""
    kinds = [
        (dtype, reduction)
        for dtype in TYPES
        for reduction in (reductions_of(dtype) if operation in REDUCING else [None] * 3)
    ]
    seeds = itertools.count(seed * 10_000 + (REDUCING + MOVING).index(operation) * 200)
    compared = 0
    for (dtype, reduction), number in zip(kinds, seeds, strict=False):
        case = Case(number, group, device, dtype, reduction, odd_strides=True)
        label = f"{operation.__name__} of {dtype}, {reduction}, shape {case.shape}, seed {number}"
        pairs = operation(case)
        got = [tensor.cpu().to(case.wide) for tensor, _ in pairs]
        wanted = [values.to(dtype).to(case.wide) for _, values in pairs]
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=label)
        if reference is not None and takes(reference, operation, case):
            theirs = operation(Case(number, reference, device, dtype, reduction, odd_strides=False))
            wanted = [tensor.cpu().to(case.wide) for tensor, _ in theirs]
            # Results alone: theirs may overwrite an input.
            results = slice(1 if operation in REDUCING else None)
            message = f"{label}, against {dist.get_backend(reference)}"
            torch.testing.assert_close(got[results], wanted[results], rtol=0, atol=0, msg=message)
            compared += 1
    return len(kinds), compared
