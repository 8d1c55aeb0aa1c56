"""Process groups and their collectives."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from cohort import _abi, _native
from cohort._memory import Memory, invalid, memory_of
from cohort.errors import Error
from cohort.options import BACKENDS, Backend, choice

if TYPE_CHECKING:
    from cohort.registry import Registry

_T = TypeVar("_T")
_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which means another stream on each thread.

ReduceOp = Literal["sum", "product", "min", "max", "average"]


class Send(NamedTuple):
    """One message of Group.batch."""

    array: Any
    peer: int


class Receive(NamedTuple):
    """One message of Group.batch."""

    array: Any
    peer: int


class Group(_native.Handle):
    """A handle on a process group. It owns nothing, and raises StaleError once that is released.

    Arrays are contiguous PyTorch tensors, or have the buffer protocol or the CUDA array interface.
    Roots and peers are ranks within the group. On the NCCL backend a call returns once it is queued
    on `stream`, a cudaStream_t such as torch.cuda.current_stream().cuda_stream, and the arrays must
    outlive it there.
    """

    def __init__(self, address: int) -> None:
        super().__init__(address, "group_free")
        info = self._info()
        self.name: str = _native.decode(info.name)
        self.members: tuple[int, ...] = _native.read_array(ctypes.c_int, info.members, info.size)
        # The same by their rank within the group, which differs if an order was chosen.
        self.ranks: tuple[int, ...] = _native.read_array(ctypes.c_int, info.ranks, info.size)
        self.rank: int = info.rank
        self.size: int = info.size
        # The registry ranks of the members after and before this one, in a ring.
        self.next: int = info.next
        self.previous: int = info.previous
        self.backend: Backend = BACKENDS[info.backend]
        self._registry: Callable[[], Registry | None] = lambda: None
        self._connected: set[str] = set()  # NCCL waits for peers at the first call of each kind.
        self._inside: list[None] = []  # An entry for each call that is running.
        self._alarm: Any = None  # Of the process group that it is behind, if any.

    @property
    def stale(self) -> bool:
        return bool(self._info().stale)

    @property
    def nvls(self) -> bool:
        """Whether NCCL may use NVLS for it in this rank's NVLink domain."""
        return bool(self._info().nvls)

    def set_collective_deadline(self, seconds: float) -> None:
        """How long this rank's later collectives on the group may take."""
        _native.call("group_set_collective_deadline", self, seconds)

    def nccl(self) -> int:
        """The ncclComm_t, until the group is released. Do not destroy or abort it."""
        return self._wait(lambda: _native.get("group_nccl", self))

    def stream(self) -> int:
        """A cudaStream_t that belongs to the group's communicator, and ends with it."""
        return _native.get("group_stream", self)

    def all_reduce(self, array: Any, op: ReduceOp = "sum", *, stream: int = 0) -> None:
        """In place."""
        data = self._memory(array)
        place = data.address, data.address, data.count, data.type
        self._queue("all_reduce", stream, *place, choice("op", op, ReduceOp))

    def reduce(self, array: Any, root: int, op: ReduceOp = "sum", *, stream: int = 0) -> None:
        """In place on the root."""
        data = self._memory(array)
        place = data.address, data.address, data.count, data.type
        self._queue("reduce", stream, *place, choice("op", op, ReduceOp), root)

    def broadcast(self, array: Any, root: int, *, stream: int = 0) -> None:
        data = self._memory(array)
        self._queue("broadcast", stream, data.address, data.count, data.type, root)

    def all_gather(self, source: Any, result: Any, *, stream: int = 0) -> None:
        """`result` takes every member's `source`, one after another."""
        give, take = self._pair(source, result)
        _expect("result", take, give.count * self.size)
        self._queue("all_gather", stream, give.address, take.address, give.count, give.type)

    def reduce_scatter(
        self, source: Any, result: Any, op: ReduceOp = "sum", *, stream: int = 0
    ) -> None:
        """`source` has a piece of the size of `result` for each member."""
        give, take = self._pair(source, result)
        _expect("source", give, take.count * self.size)
        place = give.address, take.address, take.count, give.type
        self._queue("reduce_scatter", stream, *place, choice("op", op, ReduceOp))

    def all_to_all(
        self,
        source: Any,
        result: Any,
        source_counts: Sequence[int] | None = None,
        result_counts: Sequence[int] | None = None,
        *,
        stream: int = 0,
    ) -> None:
        """Each array has a piece for each member: of equal size, or of so many elements."""
        give, take = self._pair(source, result)
        sent = self._counts("source", give, source_counts)
        received = self._counts("result", take, result_counts)
        if source_counts is None and result_counts is None:
            _expect("result", take, give.count)
            self._queue("all_to_all", stream, give.address, take.address, sent[0], give.type)
        else:
            pieces = give.address, sent, take.address, received
            self._queue("all_to_all_v", stream, *pieces, give.type)

    def send(self, array: Any, peer: int, *, stream: int = 0) -> None:
        data = self._memory(array, written=False)
        self._queue("send", stream, data.address, data.count, data.type, peer)

    def receive(self, array: Any, peer: int, *, stream: int = 0) -> None:
        data = self._memory(array)
        self._queue("receive", stream, data.address, data.count, data.type, peer)

    def batch(self, transfers: Sequence[Send | Receive], *, stream: int = 0) -> None:
        """Runs the transfers together, so that members which send and receive cannot deadlock."""
        held = [self._memory(it.array, written=isinstance(it, Receive)) for it in transfers]
        structs = [
            _abi.struct(
                "transfer",
                buffer=data.address,
                count=data.count,
                direction=isinstance(transfer, Receive),
                type=data.type,
                peer=_native.fit(transfer.peer),
            )
            for transfer, data in zip(transfers, held, strict=True)
        ]
        items = (type(_abi.struct("transfer")) * len(structs))(*structs)
        self._queue("batch", stream, items, len(structs))

    def barrier(self, *, stream: int = 0) -> None:
        """Returns once every member has called it and `stream` has run up to here."""
        self._queue("barrier", stream)

    def synchronize(self, *, stream: int = 0) -> None:
        """Waits for the group's queued work and for `stream`. Raises unless the work was sound.

        An abort ends kernels early, so waiting for the stream alone does not show that.
        """
        self._queue("synchronize", stream)

    def agree_on_replay(self, size: int | None) -> int | None:
        """The largest size at which members can replay a graph, or None if any of them cannot."""
        if size is not None and size < 0:
            raise invalid(f"the size is {size}; give None if this rank cannot replay")
        agreed = ctypes.c_int64()
        mine = -1 if size is None else size
        self._wait(lambda: _native.call("agree_on_replay", self, mine, ctypes.byref(agreed)))
        return None if agreed.value < 0 else agreed.value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and bool(_native.raw("group_equal", self, other))

    def __hash__(self) -> int:
        return hash((self.name, self.members))

    def __repr__(self) -> str:
        return f"<cohort.Group {self.name!r} of {self.members}{', stale' if self.stale else ''}>"

    def _of(self, registry: "Registry") -> "Group":
        self._registry = weakref.ref(registry)
        return self

    def _queue(self, name: str, stream: int, *arguments: Any) -> None:
        blocks = self.backend == "host" or name in ("barrier", "synchronize")
        if self._alarm and not blocks:
            self._alarm.note()
        aside = (blocks or name not in self._connected) and stream != _PER_THREAD_STREAM
        self._wait(lambda: _native.call(name, self, *arguments, stream), aside=aside)
        self._connected.add(name)

    def _wait(self, call: Callable[[], _T], *, aside: bool = True) -> _T:
        registry = self._registry() if aside and self.size > 1 else None
        self._inside.append(None)
        try:
            return registry._interruptibly(call) if registry else call()
        except Error:
            if self._alarm and self._failed():
                self._alarm.excuse()
            raise
        finally:
            self._inside.pop()

    def _failed(self) -> bool:
        error = _native.raw("group_finished", self, ctypes.byref(ctypes.c_bool()))
        _native.raw("error_free", error)
        return bool(error)

    def _info(self) -> Any:
        return _native.get_struct("group_get_info", "group_info", self)

    def _memory(self, array: Any, *, written: bool = True) -> Memory:
        data = memory_of(array, written=written)
        if data.on_gpu != (self.backend == "nccl"):
            wanted = "host" if data.on_gpu else "GPU"
            raise invalid(f"group {self.name!r} is on {self.backend}; pass {wanted} memory")
        return data

    def _pair(self, source: Any, result: Any) -> tuple[Memory, Memory]:
        give, take = self._memory(source, written=False), self._memory(result)
        if give.element != take.element:
            raise invalid(f"source is of {give.element} and result of {take.element}; use one type")
        return give, take

    def _counts(self, name: str, data: Memory, counts: Sequence[int] | None) -> Any:
        if counts is None:
            counts = [data.count // self.size] * self.size
        if len(counts) != self.size:
            raise invalid(f"{name}_counts has {len(counts)} counts for {self.size} members")
        _expect(name, data, sum(counts))
        return _native.array(ctypes.c_size_t, counts)[0]


def _expect(name: str, data: Memory, count: int) -> None:
    if data.count != count:
        raise invalid(f"{name} has {data.count} elements, and this call needs {count}")
