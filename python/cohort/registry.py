"""The registry, which owns a rank's groups and all that hangs on them."""

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_void_p
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any

from cohort import _native
from cohort._memory import Memory, invalid, memory_of
from cohort.bootstrap import Bootstrap
from cohort.errors import Code, Error, StaleError
from cohort.group import Group
from cohort.layout import Layout, layout_text
from cohort.options import BACKENDS, Backend, GroupSpec, Options, options_struct, spec_struct
from cohort.report import Report, take_report

# Registries that have not been closed. Collecting one must not end it, since that is collective.
open_registries: list["Registry"] = []
# Told of each teardown's report; the pytest fixture listens.
teardown_listeners: list[Callable[[Report], None]] = []


@dataclass(frozen=True)
class Info:
    """Where a registry runs, and what this rank has spent on the bootstrap so far."""

    rank: int
    size: int
    backend: Backend
    backend_reason: str
    device: int | None
    device_name: str
    nccl_version: str
    no_nvls_reason: str | None  # None if NVLS works on every rank.
    rounds: int
    messages: int
    bytes: int


class Attachment(_native.Handle):
    """A handle on something that hangs on groups. Dropping it releases nothing."""

    def __init__(self, address: int) -> None:
        super().__init__(address, "attachment_free")

    @property
    def stale(self) -> bool:
        return bool(_native.raw("attachment_is_stale", self))


class SymmetricBuffer(Attachment):
    """Memory of one size on each member of a group, as device addresses."""

    @property
    def local(self) -> int:
        return int(self._view().local)

    @property
    def peers(self) -> tuple[int, ...]:
        view = self._view()
        return _native.read_array(c_void_p, view.peers, view.peer_count)

    @property
    def multicast(self) -> int | None:
        """A store here reaches all members. None without multicast."""
        return int(self._view().multicast or 0) or None

    @property
    def size(self) -> int:
        return int(self._view().bytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """This rank's memory as bytes, for torch.as_tensor or CuPy. Drop those before it goes."""
        return {"data": (self.local, False), "shape": (self.size,), "typestr": "|u1", "version": 2}

    def _view(self) -> Any:
        return _native.get_struct("symmetric_get_view", "symmetric_view", self)


class Staging(Attachment):
    """A pool of pinned host buffers for copies to the device."""

    def copy(self, destination: Any, source: Any, *, stream: int = 0) -> None:
        """Queues the copy without synchronizing. `source` may be reused at once."""
        target, data = _gpu_memory(destination), memory_of(source, written=False)
        if data.on_gpu or data.size > target.size:
            raise invalid(f"the source must be host memory of at most {target.size} bytes")
        _native.call("staging_copy", self, target.address, data.address, data.size, stream)


class PendingReport(_native.Handle):
    """A teardown that is finishing in the background."""

    def done(self) -> bool:
        return bool(_native.raw("pending_is_done", self))

    def result(self) -> Report:
        """Waits for it, which takes no longer than the registry's deadline."""
        return _announce(take_report(_native.get("pending_wait", self)))


@_native.callback(c_void_p, c_void_p)
def _on_fault(context: int, fault: int) -> None:
    if handle := _native.contexts.get(context):
        handle(_native.to_exception(fault))


@_native.callback(c_void_p)
def _on_release(context: int) -> None:
    _native.contexts.pop(context)()


class Registry:
    """Owns a rank's process groups. pg/registry.h gives each call's contract.

    Making it is collective, and so is ending it: leave its `with` block, or call close. A block
    that is left by an exception aborts instead, so that peers are not kept waiting.
    """

    def __init__(self, bootstrap: Bootstrap, options: Options | None = None) -> None:
        self.options = options or Options()
        self._changed = threading.Condition()
        self._calls = 0
        self._address: int | None = None
        self._default: Group | None = None
        self._borrowed: list[Group] = []
        self._outlives_tests = False
        settings, _streams = options_struct(self.options)
        self._fault_context = _native.new_context(self._handle_fault)
        if self.options.on_fault:
            settings.on_fault, settings.fault_context = _on_fault, self._fault_context
        try:
            self._address = _native.get("registry_create", bootstrap.make(), settings)
        except BaseException:
            del _native.contexts[self._fault_context]
            raise
        self._site = _native.site()
        info = self.info()
        self.rank, self.size, self.backend = info.rank, info.size, info.backend
        open_registries.append(self)

    def __enter__(self) -> "Registry":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close().check()
        elif not self.closed:
            self.abort(f"rank {self.rank} raised {error!r}")
            self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a cohort.Registry cannot be copied or leave its process")

    @property
    def closed(self) -> bool:
        return self._address is None

    def close(self) -> Report:
        """Destroys everything, the default group too, and ends the registry. Can be repeated."""
        if self.closed:
            return Report()
        if _native.in_callback():
            message = "close would wait for the callback that calls it; close after that returns"
            raise Error(message, Code.FAILED_PRECONDITION)
        try:
            report = self.destroy()
            spared = [it for it in (*self._borrowed, self._default) if it and not it.stale]
            if spared:
                ended = tuple(item for item in report.items if item.outcome != "held")
                report = replace(report, items=ended) + self.release(spared)
        except BaseException as error:  # Such as KeyboardInterrupt. Peers wait for the rest.
            with contextlib.suppress(StaleError):
                self.abort(f"rank {self.rank} raised {error!r}")
            raise
        finally:
            self._free()
        return report

    def _free(self) -> None:
        with self._changed:
            address, self._address = self._address, None
            self._changed.wait_for(lambda: self._calls == 0)
        if address is not None:
            _native.raw("registry_free", address)
            del _native.contexts[self._fault_context]
            open_registries.remove(self)

    def info(self) -> Info:
        with self._use() as address:
            info = _native.get_struct("registry_info", "info", address)
            no_nvls = info.no_nvls_reason
            return Info(
                rank=info.rank,
                size=info.size,
                backend=BACKENDS[info.backend],
                backend_reason=_native.decode(info.backend_reason),
                device=None if info.device < 0 else info.device,
                device_name=_native.decode(info.device_name),
                nccl_version=_native.decode(info.nccl_version),
                no_nvls_reason=None if no_nvls is None else _native.decode(no_nvls),
                rounds=info.rounds,
                messages=info.messages,
                bytes=info.bytes,
            )

    # Making groups. A layout may also be the text of a config file.

    def initialize(self, layout: Layout | str, ranks: Iterable[int] | None = None) -> None:
        """Makes every group of a layout, or none. Collective over all ranks, or over `ranks`."""
        if ranks is None:
            self._call("initialize", layout_text(layout), _native.site())
        else:
            self._call(
                "initialize_over", layout_text(layout), *_native.ranks(ranks), _native.site()
            )

    def reconfigure(self, layout: Layout | str) -> Report:
        """Changes to another layout and keeps the communicators that it can use. Collective."""
        return self._tear_down("reconfigure", layout_text(layout), _native.site())

    def new_group(self, members: Iterable[int], spec: GroupSpec | None = None) -> Group:
        """Makes a further group. Collective over the members alone."""
        settings = spec_struct(spec or GroupSpec())
        return Group(self._get("new_group", *_native.ranks(members), settings, _native.site()))

    def default(self) -> Group:
        """The group of all ranks, which destroy spares. Collective when it has to be made."""
        self._default = Group(self._get("default_group", _native.site()))
        return self._default

    def borrow(self, communicator: int, members: Iterable[int], name: str) -> Group:
        """Wraps an ncclComm_t of the caller's, which Cohort never destroys or aborts."""
        ranks = _native.ranks(members)
        group = Group(self._get("borrow_nccl", communicator, *ranks, name, _native.site()))
        self._borrowed = [*(other for other in self._borrowed if not other.stale), group]
        return group

    def warm_up(self) -> None:
        """Makes and connects every communicator that is still lazy. Collective."""
        self._call("warm_up")

    # Finding groups.

    def find(self, key: str | Iterable[int]) -> Group:
        """By a layout's kind, such as "tp", by name, or by members."""
        if isinstance(key, str):
            return Group(self._get("find", key))
        return Group(self._get("find_members", *_native.ranks(key)))

    def groups(self) -> list[Group]:
        """All live groups, in the order of their making."""
        count = ctypes.c_size_t(32)
        while True:
            handles = (c_void_p * count.value)()
            self._call("list_groups", handles, len(handles), ctypes.byref(count))
            groups = [Group(address) for address in itertools.takewhile(bool, handles)]
            if len(groups) == count.value:
                return groups

    # Attaching. What is attached is released once, newest first, before the first of its groups.

    def attach_callback(
        self, groups: Iterable[Group], release: Callable[[], object], name: str = "callback"
    ) -> Attachment:
        """`release`, such as a torch.cuda.CUDAGraph's reset, runs on a thread of Cohort's."""
        if not callable(release):
            raise TypeError(f"release is {release!r}; give the function, not its result")
        context = _native.new_context(release)
        try:
            return self._attach("attach_callback", groups, _on_release, context, name)
        except BaseException:
            del _native.contexts[context]
            raise

    def attach_graph(
        self, groups: Iterable[Group], graph: int, executable: int, name: str = "graph"
    ) -> Attachment:
        """Takes ownership of a cudaGraph_t and a cudaGraphExec_t; either may be 0."""
        return self._attach("attach_graph", groups, graph, executable, name)

    def register_buffer(self, groups: Iterable[Group], array: Any) -> Attachment:
        """Registers GPU memory with NCCL. The array must outlive the attachment."""
        data = _gpu_memory(array)
        return self._attach("register_buffer", groups, data.address, data.size)

    def register_window(self, groups: Iterable[Group], array: Any) -> Attachment:
        """Likewise as a symmetric window. Collective over each group in turn."""
        data = _gpu_memory(array)
        return self._attach("register_window", groups, data.address, data.size)

    def allocate_symmetric(self, group: Group, size: int) -> SymmetricBuffer:
        """`size` bytes on each member. Collective over the group."""
        return SymmetricBuffer(
            self._get("allocate_symmetric", _handle(group), size, _native.site())
        )

    def new_staging(self, capacity: int) -> Staging:
        """A pool of at most `capacity` bytes, which the next destroy frees."""
        return Staging(self._get("new_staging", capacity, _native.site()))

    # Tearing down. These carry on past errors, which they put in the report.

    def destroy(self) -> Report:
        """Releases the layout, further groups and attachments, but not the default group."""
        return self._tear_down("destroy")

    def destroy_in_background(self) -> PendingReport:
        """Returns once nothing can use the groups, and leaves NCCL's slow last step to a thread."""
        return PendingReport(self._get("destroy_in_background"), "pending_free")

    def release(self, target: Attachment | Group | Iterable[Group]) -> Report:
        """Releases an attachment, or further groups. Several in one call take the time of one."""
        if isinstance(target, Attachment):
            return self._tear_down("release_attachment", target)
        groups = [target] if isinstance(target, Group) else list(target)
        return self._tear_down("release_groups", *_handles(groups))

    def abort(self, reason: str = "abort was called") -> Report:
        """Ends every group without waiting for peers or queued work. Local."""
        return self._tear_down("abort", reason)

    # Recovering and sleeping.

    def roll_call(self) -> None:
        """Meets all ranks on the bootstrap. The error's absent_ranks tells who is lost."""
        self._call("roll_call")

    def shrink(self, group: Group, lost: Iterable[int]) -> Group:
        """Aborts every group that holds a lost rank, and makes one of `group`'s other members."""
        return Group(self._get("shrink", _handle(group), *_native.ranks(lost), _native.site()))

    def suspend(self, names: Iterable[str] = (), *, release_communicators: bool = False) -> Report:
        """Gives back the GPU memory of the named groups, or of all, until resume. Collective."""
        listed = _native.array(ctypes.c_char_p, [names] if isinstance(names, str) else names)
        return take_report(self._get("suspend", int(release_communicators), *listed))

    def resume(self) -> None:
        self._call("resume")

    # Looking inside.

    def inventory(self) -> Report:
        """Everything that the ledger holds now."""
        return take_report(self._get("inventory"))

    def dump(self) -> str:
        """Recent lifecycle calls and collectives as JSON, for cohort-doctor --explain."""
        with self._use() as address:
            return _native.get_text("dump", address)

    def trace(self) -> str:
        """Recent lifecycle phases as a Chrome trace."""
        with self._use() as address:
            return _native.get_text("trace", address)

    @contextlib.contextmanager
    def _use(self) -> Iterator[int]:
        """Keeps close, on another thread, from freeing the registry under a call."""
        with self._changed:
            if (address := self._address) is None:
                raise StaleError("the registry is closed; make a new one", Code.FAILED_PRECONDITION)
            self._calls += 1
        try:
            yield address
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def _call(self, name: str, *arguments: Any) -> None:
        with self._use() as address:
            _native.call(name, address, *arguments)

    def _get(self, name: str, *arguments: Any) -> int:
        with self._use() as address:
            return _native.get(name, address, *arguments)

    def _tear_down(self, name: str, *arguments: Any) -> Report:
        return _announce(take_report(self._get(name, *arguments)))

    def _attach(self, name: str, groups: Iterable[Group], *arguments: Any) -> Attachment:
        listed = list(groups)
        return Attachment(self._get(name, *_handles(listed), *arguments, _native.site()))

    def _handle_fault(self, fault: Error) -> None:
        assert self.options.on_fault
        try:
            self.options.on_fault(fault)
        except BaseException as error:
            with contextlib.suppress(StaleError):
                self.abort(f"on_fault raised {error!r} while handling: {fault}")


def _handle(group: Group) -> int:
    """The caller keeps the group alive. ctypes would take any number or handle for one."""
    if not isinstance(group, Group):
        raise TypeError(f"expected a cohort.Group, not {group!r}; cohort.torch.group_of gives one")
    return group._address


def _handles(groups: list[Group]) -> tuple[Any, int]:
    return _native.array(c_void_p, map(_handle, groups))


def _gpu_memory(array: Any) -> Memory:
    data = memory_of(array, written=True)
    if not data.on_gpu:
        raise invalid("this call needs GPU memory")
    return data


def _announce(report: Report) -> Report:
    for listener in teardown_listeners:
        listener(report)
    return report
