"""A registry and the process groups on it. Their collectives are in the C++ extension."""

import contextlib
import dataclasses
import logging
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from cohort import _native
from cohort.bootstrap import Bootstrap, TorchStore, _over_torch_store, mpi_bootstrap
from cohort.errors import Code, Error, StaleError
from cohort.group import Group
from cohort.options import GroupSpec, Options
from cohort.registry import Attachment, PendingReport, Registry
from cohort.report import Item, Report
from cohort.torch import _extension, _recorder
from cohort.torch._notices import Notices
from cohort.torch._restart import restarter_at_work

log = logging.getLogger("cohort")
# How long a destroy waits for another thread to come out of a group, before it aborts.
_BLOCKED_SECONDS = 0.5

worlds: list["World"] = []  # Those that are open, oldest first.


@dataclasses.dataclass(frozen=True)
class Request:
    """Where a new world's ranks meet."""

    store: Any
    group_rank: int
    global_ranks: Sequence[int]  # What PyTorch's default group calls them.
    timeout: timedelta


@_native.callback(*[_native.POINTER] * 3, _native.SIZE)
def _before_abort(context: int, cause: int, groups: int, count: int) -> None:
    if (world := _native.contexts.get(context)) and world.root:
        handles = _native.read_array(_native.POINTER, groups, count)
        cut_short = [Group(_native.get("group_copy", it)) for it in handles]
        world.before_abort(str(_native.to_exception(cause)), cut_short)


class World(Registry):
    """Its root is the first group, which spans its ranks and gives them their numbers."""

    def __init__(self, bootstrap: Bootstrap, options: Options) -> None:
        self.root: Owner | None = None
        self.owners: dict[Any, Owner] = {}  # By backend, oldest first.
        self.asked: Options | None = None  # The options as the caller gave them.
        self.default_group: weakref.ref[Any] | None = None  # PyTorch's, if numbered alike.
        self.global_ranks: Sequence[int] = ()
        self._notices: Notices | None = None
        self._asking: list[object] = []  # An entry for each abort that the program has asked for.
        self._restarting = False
        self._cause = ""  # Of the latest fault.
        self._untold = Report()
        super().__init__(bootstrap, options)
        self._outlives_tests = True
        _recorder.nccl_version = self.info().nccl_version

    def _complete(self, settings: Any) -> None:
        settings.before_abort = _extension.load().alarm_before(_before_abort.value)

    def start(self, request: Request, spec: GroupSpec) -> "Owner":
        """Makes the root."""
        self.global_ranks = request.global_ranks
        try:
            self.root = Owner(self, self.default(), spec, request.timeout)
            if self.backend == "nccl" and self.size > 1:
                store, hosts = TorchStore(request.store), bool(self._visit and self._visit.hosts)
                self._notices = Notices(store, self.rank, self.size, self._hear, hosts=hosts)
        except BaseException as error:
            self.abort(f"the default group could not be made: {error}")
            self.close()
            raise
        worlds.append(self)
        return self.root

    def add(self, members: Sequence[int], spec: GroupSpec, timeout: timedelta) -> "Owner":
        """Where groups are lazy, naming one takes no message."""
        # Not PyTorch's name for it, on which ranks need not agree.
        name = spec.name or f"ranks {members[0]}..{members[-1]}"
        spec = dataclasses.replace(spec, name=name, deferred=True, keep_order=True)
        return Owner(self, self.new_group(members, spec), spec, timeout)

    # Faults.

    def abort(self, reason: str = "abort was called") -> Report:
        with self._asked():
            return super().abort(reason)

    def abort_groups(self, groups: Iterable[Group], reason: str = "abort was called") -> Report:
        with self._asked():
            return super().abort_groups(groups, reason)

    @contextlib.contextmanager
    def _asked(self) -> Iterator[None]:
        if _native.in_callback():  # As from on_fault, on behalf of no thread of the program's.
            yield
            return
        _extension.load().excuse_this_thread()
        self._asking.append(None)
        try:
            yield
        finally:
            self._asking.pop()

    @property
    def contains_faults(self) -> bool:
        given = self.options
        return bool(given.contain_faults or given.watch_ranks or given.spares or given.secret)

    def give_up(self, reason: str, *, asked: bool = True, only: Sequence[Group] = ()) -> None:
        """Aborts, and leaves the report for the next release. Unless `asked`, it is a fault."""
        with contextlib.suppress(StaleError), self._asked() if asked else contextlib.nullcontext():
            report = super().abort_groups(only, reason) if only else super().abort(reason)
            self._untold += _without(report, "stranded")

    def give_way_to_restarter(self) -> None:
        """It raises an exception of its own in the training thread, and restarts all ranks."""
        self._restarting = True
        _extension.load().excuse_all_threads()
        self.give_up("the job is restarting")

    def _log_fault(self, cause: str) -> None:
        self._cause = cause
        if not (self._asking or self._restarting):
            log.error("rank %d: a process group failed or was aborted: %s", self.rank, cause)

    def _write_record(self) -> None:
        if not (self._asking or self._restarting):
            rank = self.global_ranks[self.rank]
            _recorder.write_after_fault(rank, on_gpu=self.backend == "nccl")

    def explain(self, message: str) -> str:
        """The error of a call on a group that has failed, with the cause if that is missing."""
        if self.backend == "host" and not self._cause:  # There, no abort need follow.
            self._log_fault(message)
            self._write_record()
        return message if self._cause in message else f"{message}. The cause: {self._cause}"

    def before_abort(self, cause: str, cut_short: Sequence[Group]) -> None:
        self._log_fault(cause)
        if cut_short and self._notices and not self._restarting:
            self._notices.post(cause, sorted({group.members for group in cut_short}))
        self._write_record()

    def _hear(self, cause: str, groups: list[list[int]]) -> None:
        with contextlib.suppress(StaleError):
            if touched := [group for group in self.groups() if list(group.members) in groups]:
                self.give_up(cause, asked=False, only=touched if self.contains_faults else ())
        self._write_record()  # The analyzer wants every rank's.

    def _handle_fault(self, fault: Error) -> None:
        self._write_record()  # The program's handler may end the process.
        super()._handle_fault(fault)

    # Ending groups.

    def release_owners(self, owners: Sequence["Owner"], *, wait: bool, keep: bool) -> Report:
        """Releases or recycles their groups. Without `wait`, NCCL's last step may go on after."""
        self._make_way(owners)
        groups, report = self._close(owners)
        keep &= self.options.keep_idle > 0
        if groups and wait:
            report += self.recycle(groups) if keep else self.release(groups)
        elif groups:
            report += self._release_soon(groups, keep=keep)
        return report + self._late_problems()

    def end(self, steps: Iterable[Sequence["Owner"]]) -> Report:
        """Releases the other groups, step by step, then the root. NCCL's waits overlap."""
        assert self.root
        self._make_way(list(self.owners.values()))
        report = Report()
        pending: list[PendingReport] = []
        for step in (*steps, None):
            groups, closing = self._close(list(self.owners.values()) if step is None else step)
            report += closing
            if step is None and groups and set(self.groups()) - set(groups):
                report += _without(self.destroy(), "held", "stranded")  # The program's own.
            if groups := [group for group in groups if not group.stale]:
                pending.append(self.release_in_background(groups))
                # A lost rank would cost each further step a deadline.
                if pending[-1].done() and (cause := pending[-1].result().forced):
                    self.give_up(str(cause), asked=False)
        for each in pending:
            report += _without(each.result(), "stranded")  # Closing lists those.
        report += _without(self._late_problems(), "stranded")
        if self._notices:
            self._notices.stop()
            self._notices = None  # It holds the store, which may be the server.
        self._in_good_order &= report.forced is None
        return report + self.close()

    def _make_way(self, owners: Sequence["Owner"]) -> None:
        """A teardown in good order would wait for a stuck thread until the timeout."""
        if self._forked:
            return
        if restarter_at_work():
            self.give_way_to_restarter()
        until = time.monotonic() + _BLOCKED_SECONDS
        while blocked := [it for it in owners if it.blocks()]:
            if time.monotonic() > until:
                name = blocked[0].group.name
                self.give_up(f"group {name!r} was destroyed while a thread was blocked in it")
                break
            time.sleep(0.005)

    def _close(self, owners: Sequence["Owner"]) -> tuple[list[Group], Report]:
        """Takes the process groups out of use, and gives the groups that are left to release."""
        groups: list[Group] = []
        report = Report()
        for owner in owners:
            if self.owners.pop(owner.backend, None) and not self._forked:
                try:
                    owner.backend.close(not owner.group.stale)
                except dist.DistBackendError as error:
                    report += Report(error=Error(str(error), Code.ABORTED))
                groups += [it for it in owner.groups() if not it.stale]
        return groups, report

    def _release_soon(self, groups: Sequence[Group], *, keep: bool) -> Report:
        """The report tells only what is known: communicators are "releasing"."""
        began, before = time.monotonic(), self.inventory().items
        pending = (self.recycle_in_background if keep else self.release_in_background)(groups)
        # How the release of an attachment went is known only with the rest.
        if pending.done() or any(it.kind not in ("group", "communicator") for it in before):
            return pending.result()
        self._unfinished.append(pending)
        after = self.inventory().items
        idle = [item for item in after if item.outcome == "idle"]
        kept = _with_outcome("idle", after) - _with_outcome("idle", before)
        gone = _with_outcome("held", before) - _with_outcome("held", after) - kept
        outcomes: Any = {"group": "released", "communicator": "releasing"}
        items: list[Item] = []
        for item in before:
            if item.outcome == "held" and gone[_identity(item)] > 0:
                gone[_identity(item)] -= 1
                items.append(dataclasses.replace(item, outcome=outcomes[item.kind]))
        return Report((*items, *idle), elapsed=time.monotonic() - began)

    def _late_problems(self) -> Report:
        """What went wrong since the last report, in the background or by an abort."""
        report, self._untold = self._untold, Report()
        for late in self._settle(wait=self.root not in self.owners.values()):
            if not late.clean:
                stranded = tuple(it for it in late.items if it.outcome == "stranded")
                report += Report(stranded, error=late.error)
        return report


class Owner:
    """The Cohort groups behind one process group. The extension calls its methods."""

    def __init__(self, world: World, group: Group, spec: GroupSpec, timeout: timedelta) -> None:
        self.registry, self.group, self.spec = world, group, spec
        self.pairs: dict[int, Group] = {}
        self.pools: dict[Any, tuple[Any, bool, dict[int, Attachment]]] = {}  # See _nccl_api.
        self.timeout: float | None = None  # PyTorch's, unless the registry has a deadline for all.
        self._extra_seconds = 0.0
        self._pairing = threading.Lock()
        self.backend = _extension.load().make_backend(
            group._address,
            -1 if world._device is None else world._device,
            spec.options.high_priority_stream,
            world._any_thread,
            self,
            world._fault_context,
            [world.global_ranks[it] for it in group.ranks],
        )
        group._alarm = _CallersOf(self)
        world.owners[self.backend] = self
        if world.options.collective_deadline is None:
            self.set_timeout(timeout.total_seconds())
        self.backend.note_timeout(self._usual_timeout())

    def groups(self) -> list[Group]:
        return [self.group, *self.pairs.values()]

    def blocks(self) -> bool:
        """Whether a call is blocked in the group, or another thread's work on it is unfinished."""
        return bool(self.group._inside or self.backend.blocks())

    def shutdown(self) -> None:
        release_and_log([self])

    def abort(self) -> None:
        self.give_up()
        release([self])

    def give_up(self) -> None:
        alone = self.registry.contains_faults and self is not self.registry.root
        reason = f"process group {self.group.name!r} was aborted"
        self.registry.give_up(reason, only=self.groups() if alone else ())

    def interrupt(self) -> None:
        self.registry.give_up(f"a signal handler raised during a call on {self.group.name!r}")

    def explain(self, message: str) -> str:
        return self.registry.explain(message)

    def set_timeout(self, seconds: float) -> None:
        self._set_deadlines(seconds + self._extra_seconds)
        self.timeout = seconds

    def extend_timeout(self, seconds: float) -> None:
        self._extra_seconds += seconds
        self._set_deadlines(self._usual_timeout() + self._extra_seconds)

    def end_extension(self) -> None:
        self._extra_seconds = 0
        self._set_deadlines(self._usual_timeout())

    def _usual_timeout(self) -> float:
        usual: Any = self.timeout or self.registry.options.collective_deadline
        return float(usual.total_seconds() if isinstance(usual, timedelta) else usual)

    def _set_deadlines(self, seconds: float) -> None:
        self.backend.note_timeout(seconds)
        for group in self.groups():
            with contextlib.suppress(StaleError):  # The next collective tells of an abort.
                group.set_collective_deadline(seconds)

    def connect(self) -> None:
        if self.registry.options.lazy and self.group.size > 1:
            self.group.barrier()

    def pair(self, peer: int) -> int:
        with self._pairing:
            if peer not in self.pairs:
                members = [self.group.ranks[rank] for rank in sorted((self.group.rank, peer))]
                name = f"{self.group.name}:{members[0]}-{members[1]}"
                options = dataclasses.replace(self.spec.options, sharp=False, nvls_priority=-1)
                spec = GroupSpec(name=name, options=options, keep_order=True)
                try:
                    self.pairs[peer] = self.registry.new_group(members, spec)
                except Error as error:
                    raise dist.DistBackendError(str(error)) from error
                self._set_deadlines(self._usual_timeout() + self._extra_seconds)
        return self.pairs[peer]._address

    def split(self, ranks: Sequence[int], seconds: float) -> Any:
        members, timeout = [self.group.ranks[it] for it in ranks], timedelta(seconds=seconds)
        spec = GroupSpec(name=f"{self.group.name}:split", options=self.spec.options)
        child = self.registry.add(members, spec, timeout)
        child.connect()
        return child.backend


def open_world(request: Request, options: Options) -> World:
    """Collective over the request's ranks. The options name a backend."""
    _recorder.take_capacity()
    rank, size = request.group_rank, len(request.global_ranks)
    options = dataclasses.replace(options, deadline=options.deadline or request.timeout)
    if options.backend == "nccl":
        store, make = request.store, _extension.load().store_bootstrap
        bootstrap = _over_torch_store(lambda: make(store, rank, size), store, rank, size)
        lazy = options.lazy is not False
        return World(bootstrap, dataclasses.replace(options, lazy=lazy))

    advice = "without a GPU the cohort backend needs mpirun, and its numbering of the ranks"
    if worlds:
        raise Error(f"this group has a numbering of its own; {advice}", Code.FAILED_PRECONDITION)
    # Host groups are cheap, and a lazy one could not begin with a message between two members.
    made = World(mpi_bootstrap(), dataclasses.replace(options, lazy=False))
    if (made.rank, made.size) != (rank, size):
        found = f"this is rank {rank} of {size} to PyTorch but {made.rank} of {made.size} to MPI"
        made.abort(found)
        made.close()
        raise Error(f"{found}; {advice}", Code.FAILED_PRECONDITION)
    return made


def release(
    owners: Sequence[Owner], *, in_turn: bool = False, wait: bool = True, keep: bool = False
) -> Report:
    """Releases their groups, and with a root its whole world.

    A world's groups go in one step, or `in_turn`, which also suits peers that destroy them one by
    one. Only without a root do `wait` and `keep` matter.
    """
    report = Report()
    with _extension.alarm_held():
        for world in dict.fromkeys(owner.registry for owner in owners):
            if world not in worlds:
                continue
            if world.root in owners:
                worlds.remove(world)
                others = [it for it in reversed(world.owners.values()) if it is not world.root]
                report += world.end([[it] for it in others] if in_turn else [others])
            else:
                some = [owner for owner in owners if owner.registry is world]
                report += world.release_owners(some, wait=wait, keep=keep)
    return report


def release_and_log(owners: Sequence[Owner]) -> None:
    """For destroy_process_group, which returns nothing and should leave no group half destroyed."""
    report = release(owners, in_turn=True)
    if not report.clean:
        log.error("destroying group %r: %s", owners[-1].group.name, report)


class _CallersOf:
    """Lets calls through group_of count as the process group's own. See alarm.h."""

    def __init__(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)

    def note(self) -> None:
        if owner := self._owner():
            owner.backend.note_caller()

    def excuse(self) -> None:
        _extension.load().excuse_this_thread()


def _without(report: Report, *outcomes: str) -> Report:
    items = tuple(item for item in report.items if item.outcome not in outcomes)
    return dataclasses.replace(report, items=items)


def _identity(item: Item) -> tuple[str, str, str]:
    return item.kind, item.name, item.site


def _with_outcome(outcome: str, items: Iterable[Item]) -> Counter[tuple[str, str, str]]:
    return Counter(_identity(item) for item in items if item.outcome == outcome)
