"""The registry, which owns a rank's groups and all that hangs on them."""

import contextlib
import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_void_p
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, TypeVar

from cohort import _abi, _deadline, _native, _waiting, events
from cohort.attachments import Attachment as Attachment
from cohort.attachments import Staging as Staging
from cohort.attachments import SymmetricBuffer as SymmetricBuffer
from cohort.attachments import _gpu_memory
from cohort.bootstrap import Bootstrap
from cohort.change import Change, take_change
from cohort.errors import Code, Error, StaleError
from cohort.group import Group
from cohort.layout import Layout, layout_text
from cohort.options import BACKENDS, Backend, GroupSpec, Options, options_struct, spec_struct
from cohort.report import Report, take_report

_T = TypeVar("_T")
_DEFAULT_DEADLINE = 600  # Seconds, as in pg/options.h.
# These answer from the ledger, without waiting for anyone.
_IMMEDIATE = ("find", "find_members", "inventory", "list_groups", "places")
# After one of these, an earlier abort says nothing about the peers.
_AGREEMENTS = ("initialize", "initialize_over", "default_group", "shrink", "recover", "admit")
# The methods of the calls that C names otherwise.
_METHODS = {
    "borrow_nccl": "borrow",
    "borrow_nccl_in_order": "borrow",
    "default_group": "default",
    "initialize_over": "initialize",
    "recycle_groups": "recycle",
    "recycle_groups_in_background": "recycle_in_background",
    "release_attachment": "release",
    "release_groups": "release",
}

# Registries that have not been closed. Collecting one must not end it, since that is collective.
open_registries: list["Registry"] = []
# Told of each teardown's report; the pytest fixture listens.
teardown_listeners: list[Callable[[Report], None]] = []
# While this has an entry, which the fixture gives it, new registries get NvlsOptions.verify.
_verifiers: list[object] = []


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


class PendingReport(_native.Handle):
    """A teardown that is finishing in the background."""

    def done(self) -> bool:
        return bool(_native.raw("pending_is_done", self))

    def result(self) -> Report:
        """Waits for it, which takes no longer than the registry's deadline."""

        def wait() -> Report:
            return take_report(_native.get("pending_wait", self))

        return _announce(wait() if self.done() else _waiting.interruptibly(wait, lambda _: None))


@_native.callback(c_void_p, c_void_p)
def _on_fault(context: int, fault: int) -> None:
    if registry := _native.contexts.get(context):
        registry._handle_fault(_native.to_exception(fault))


@_native.callback(c_void_p, c_void_p)
def _on_event(context: int, event: int) -> None:
    if registry := _native.contexts.get(context):
        events.tell(events.read_event(event), registry.options.on_event)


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
        self._process = os.getpid()
        self._in_good_order = True
        self._main_thread_waits = 0
        self._unfinished: list[PendingReport] = []  # That nobody else will ask about.
        self._any_thread = bootstrap._any_thread()
        settings, _streams = options_struct(self.options)
        settings.fault_context = self._fault_context = _native.new_context(self)
        if self.options.on_fault:
            settings.on_fault = _on_fault
        # A callback on the caller's thread would swallow what is raised in it from outside, such as
        # KeyboardInterrupt. So _run tells of the calls.
        settings.on_event, settings.no_call_events = _on_event, True
        settings.nvls_verify |= bool(_verifiers)
        self._complete(settings)
        self._visit = bootstrap._visit() if bootstrap._visit else None
        try:
            self._address = self._create(bootstrap.make(), settings)
        except BaseException:
            del _native.contexts[self._fault_context]
            if self._visit:
                self._visit.leave(orderly=False)
            raise
        if self._visit:
            self._visit.met()
        self._site = _native.site()
        info = self.info()
        self.rank, self.size, self.backend = info.rank, info.size, info.backend
        self._device = info.device if self.backend == "nccl" else None
        open_registries.append(self)

    def _complete(self, settings: Any) -> None:
        """Lets a subclass add to the cohort_options."""

    def _create(self, bootstrap: int, settings: Any) -> int:
        """Nothing can stop a creation. One that a signal handler gave up on is ended after it."""
        wanted = (
            threading.Lock()
        )  # Of the creation's end and the giving up, the later finds it held.

        def create() -> int:
            address = _native.get("registry_create", bootstrap, settings)
            made.append(address)
            if not wanted.acquire(blocking=False):
                _discard(address)
            return address

        made: list[int] = []
        try:
            return self._interruptibly(create)
        except BaseException:
            if not wanted.acquire(blocking=False):
                _discard(made[0])
            raise

    def __enter__(self) -> "Registry":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._forked or error is None or (isinstance(error, SystemExit) and not error.code):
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
        if self._forked:  # The registry is the parent's.
            self._address = None
        if self.closed:
            return Report()
        if _native.in_callback():
            message = "close would wait for the callback that calls it; close after that returns"
            raise Error(message, Code.FAILED_PRECONDITION)
        own = self.options.deadline or _DEFAULT_DEADLINE
        with _deadline.deadline(own if _deadline.left() is None else None):
            return self._end_for_good()

    def _end_for_good(self) -> Report:
        orderly = False
        try:
            if self._main_thread_waits and threading.current_thread() is threading.main_thread():
                self.abort("a signal handler closed the registry during a call")
            report = self.destroy()
            spared = [it for it in (*self._borrowed, self._default) if it and not it.stale]
            if spared:
                ended = tuple(item for item in report.items if item.outcome != "held")
                in_time = (_deadline.left() or 0) > 0
                rest = self.release(spared) if in_time else self.abort("close ran out of time")
                report = replace(report, items=ended) + rest
            orderly = self._in_good_order and report.forced is None
        except BaseException as error:  # Such as KeyboardInterrupt. Peers wait for the rest.
            with contextlib.suppress(StaleError):
                self.abort(f"rank {self.rank} raised {error!r}")
            raise
        finally:
            self._free(orderly)
        return report

    @property
    def _forked(self) -> bool:
        return os.getpid() != self._process

    def _free(self, orderly: bool) -> None:
        with self._changed:
            address, self._address = self._address, None
            self._changed.wait_for(lambda: self._calls == 0)
        if address is not None:
            _native.raw("registry_free", address)
            del _native.contexts[self._fault_context]
            open_registries.remove(self)
            if self._visit:
                self._visit.leave(orderly=orderly)
                self._visit = None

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
        """Sorts the members, unless the spec keeps their order. Collective over them alone."""
        settings = spec_struct(spec or GroupSpec())
        arguments = *_native.ranks(members), settings, _native.site()
        immediate = bool(settings.deferred and self.options.lazy)
        name = spec.name if spec else ""
        return Group(self._get("new_group", *arguments, immediate=immediate, group=name))._of(self)

    def new_groups(
        self, requests: Iterable[tuple[Iterable[int], GroupSpec | None]]
    ) -> list[Group | None]:
        """Makes many at once, and gives None where this rank is no member.

        Collective over all ranks that the list names, which all pass the same list.
        """
        parts = [(*_native.ranks(it), spec_struct(spec or GroupSpec())) for it, spec in requests]
        structs = [
            _abi.struct(
                "group_request",
                members=ctypes.addressof(members),
                member_count=count,
                spec=ctypes.addressof(spec),
            )
            for members, count, spec in parts
        ]
        pointers = _native.array(c_void_p, map(ctypes.addressof, structs))
        handles = (c_void_p * len(parts))()
        self._call("new_groups", *pointers, _native.site(), handles)
        return [Group(address)._of(self) if address else None for address in handles]

    def split(
        self, parent: Group, color: int | None, key: int = 0, spec: GroupSpec | None = None
    ) -> Group | None:
        """The members of `parent` that give this color, by their keys. Collective over it."""
        arguments = -1 if color is None else color, key, spec_struct(spec or GroupSpec())
        address = self._get("split", _handle(parent), *arguments, _native.site(), group=parent.name)
        return Group(address)._of(self) if address else None

    def default(self) -> Group:
        """The group of all ranks, which destroy spares. Collective when it has to be made."""
        self._default = self._group("default_group", _native.site())
        return self._default

    def borrow(
        self, communicator: int, members: Iterable[int], name: str, *, keep_order: bool = False
    ) -> Group:
        """Wraps an ncclComm_t of the caller's, which Cohort never destroys or aborts."""
        ranks = _native.ranks(members)
        function = "borrow_nccl_in_order" if keep_order else "borrow_nccl"
        group = self._group(function, communicator, *ranks, name, _native.site())
        self._borrowed = [*(other for other in self._borrowed if not other.stale), group]
        return group

    def warm_up(self) -> None:
        """Makes and connects every communicator that is still lazy. Collective."""
        self._call("warm_up")

    # Finding groups.

    def find(self, key: str | Iterable[int]) -> Group:
        """By a layout's kind, such as "tp", by name, or by members."""
        if isinstance(key, str):
            return self._group("find", key)
        return self._group("find_members", *_native.ranks(key))

    def groups(self) -> list[Group]:
        """All live groups, in the order of their making."""
        count = ctypes.c_size_t(32)
        while True:
            handles = (c_void_p * count.value)()
            self._call("list_groups", handles, len(handles), ctypes.byref(count))
            groups = [Group(address)._of(self) for address in itertools.takewhile(bool, handles)]
            if len(groups) == count.value:
                return groups

    def places(self) -> tuple[int, ...]:
        """All ranks, by their place in a layout."""
        count = ctypes.c_size_t(self.size)
        while True:
            ranks = (ctypes.c_int * count.value)()
            self._call("places", ranks, len(ranks), ctypes.byref(count))
            if count.value <= len(ranks):
                return tuple(ranks[: count.value])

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

    def release_in_background(self, groups: Iterable[Group]) -> PendingReport:
        """To release what destroy_in_background is to destroy."""
        listed = list(groups)
        return PendingReport(self._get("release_in_background", *_handles(listed)), "pending_free")

    def recycle(self, groups: Iterable[Group] | None = None) -> Report:
        """As destroy, or release, but leaves up to Options.keep_idle communicators for later."""
        if groups is None:
            return self._tear_down("recycle")
        listed = list(groups)
        return self._tear_down("recycle_groups", *_handles(listed))

    def recycle_in_background(self, groups: Iterable[Group] | None = None) -> PendingReport:
        """To recycle what destroy_in_background is to destroy."""
        if groups is None:
            return PendingReport(self._get("recycle_in_background"), "pending_free")
        listed = list(groups)
        address = self._get("recycle_groups_in_background", *_handles(listed))
        return PendingReport(address, "pending_free")

    def _settle(self, *, wait: bool) -> list[Report]:
        """The reports of the teardowns in `_unfinished` that have ended, or of all."""
        ended = [] if self._forked else [it for it in self._unfinished if wait or it.done()]
        self._unfinished = [it for it in self._unfinished if it not in ended]
        return [pending.result() for pending in ended]

    def abort(self, reason: str = "abort was called") -> Report:
        """Ends every group without waiting for peers or queued work. Local."""
        self._in_good_order = False
        return self._tear_down("abort", reason)

    def abort_groups(self, groups: Iterable[Group], reason: str = "abort was called") -> Report:
        """The same for some, and any whose work may be queued behind theirs."""
        listed = list(groups)
        return self._tear_down("abort_groups", *_handles(listed), reason)

    # Changing the ranks. These four are collective with one another; see docs/recovery.md.

    def recover(self, layout: Layout | str | None = None) -> Change:
        """Goes on without the ranks that are lost: with spares, or in a smaller layout."""
        return self._change("recover", "" if layout is None else layout_text(layout) or "{}")

    def admit(self, layout: Layout | str | None = None) -> Change:
        """The same for a job that may be healthy, which also takes on those that wait to join."""
        return self._change("admit", "" if layout is None else layout_text(layout) or "{}")

    def leave(self) -> Report:
        """In place of admit: gives up this rank's place and its groups in good order."""
        return self._tear_down("leave")

    def stand_by(self) -> Change:
        """Waits until this rank has a place, or the job has ended."""
        return self._change("stand_by")

    # Recovering by hand, and sleeping.

    def roll_call(self) -> None:
        """Meets all ranks on the bootstrap. The error's absent_ranks tells who is lost."""
        self._call("roll_call")

    def shrink(self, group: Group, lost: Iterable[int]) -> Group:
        """Aborts every group that holds a lost rank, and makes one of `group`'s other members."""
        return self._group("shrink", _handle(group), *_native.ranks(lost), _native.site())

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
        self._run(_native.call, name, arguments)

    def _get(self, name: str, *arguments: Any, immediate: bool = False, group: str = "") -> int:
        return self._run(_native.get, name, arguments, immediate=immediate, group=group)

    def _group(self, name: str, *arguments: Any) -> Group:
        return Group(self._get(name, *arguments))._of(self)

    def _change(self, name: str, *arguments: Any) -> Change:
        change = take_change(self._get(name, *arguments, _native.site()))
        _announce(change.report)
        return change

    def _run(
        self,
        how: Callable[..., _T],
        name: str,
        arguments: Any,
        *,
        immediate: bool = False,
        group: str = "",
    ) -> _T:
        def call() -> _T:
            with self._use() as address:
                return how(name, address, *arguments)

        if name in _IMMEDIATE:
            return call()
        began = time.monotonic()
        try:
            result = call() if immediate else self._interruptibly(call)
        except Error as error:
            self._tell(name, group, error, began)
            raise
        self._in_good_order |= name in _AGREEMENTS
        cause = result.forced or result.error if isinstance(result, Report) else None
        self._tell(name, group, cause, began)
        return result

    def _tell(self, name: str, group: str, cause: Error | None, began: float) -> None:
        ranks, elapsed = cause.absent_ranks if cause else (), time.monotonic() - began
        event = events.Event(time.time(), _METHODS.get(name, name), group, ranks, cause, elapsed)
        events.tell(event, self.options.on_event)

    def _interruptibly(self, call: Callable[[], _T]) -> _T:
        """Signal handlers run meanwhile. If one raises, a call that does not end is aborted."""
        if not self._any_thread or _native.in_callback():
            return call()
        if threading.get_ident() != threading.main_thread().ident:
            return call()
        self._main_thread_waits += 1
        try:
            # The call runs on another thread, which needs this one's deadline.
            in_time = _deadline.deadline(_deadline.left())(call)
            return _waiting.interruptibly(in_time, self._stop_call)
        finally:
            self._main_thread_waits -= 1

    def _stop_call(self, error: BaseException) -> None:
        if not self.closed:
            with contextlib.suppress(StaleError):
                self.abort(f"rank {self.rank} raised {error!r}")

    def _tear_down(self, name: str, *arguments: Any) -> Report:
        return _announce(self._run(lambda *it: take_report(_native.get(*it)), name, arguments))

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


def _discard(registry: int) -> None:
    _native.raw("error_free", _native.raw("abort", registry, "its creation was interrupted", None))
    _native.raw("registry_free", registry)


def _handle(group: Group) -> int:
    """The caller keeps the group alive. ctypes would take any number or handle for one."""
    if not isinstance(group, Group):
        raise TypeError(f"expected a cohort.Group, not {group!r}; cohort.torch.group_of gives one")
    return group._address


def _handles(groups: list[Group]) -> tuple[Any, int]:
    return _native.array(c_void_p, map(_handle, groups))


def _announce(report: Report) -> Report:
    for listener in teardown_listeners:
        listener(report)
    return report
