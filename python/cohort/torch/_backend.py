"""Makes and releases the groups behind PyTorch's. Their collectives are in the C++ extension.

The first group spans all ranks and is the root: it is the registry's default group, and the
registry ends with it. Usually that is PyTorch's default group too.
"""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from cohort import _native
from cohort.bootstrap import Bootstrap, mpi_bootstrap
from cohort.errors import Code, Error
from cohort.group import Group
from cohort.options import GroupOptions, GroupSpec, Options
from cohort.registry import Registry
from cohort.report import Report

NAME = "cohort"
_UNSET = -(2**31)  # In an ncclConfig_t.
_BUILD = "build it with: pip install --no-build-isolation --force-reinstall --no-deps "
_BUILD += str(_native.PACKAGE / "backend")

# PyTorch has one world in a process, and so there is at most one root.
_root: "Owner | None" = None


@functools.cache
def _extension() -> Any:
    _native.load()
    try:
        extension = importlib.import_module("cohort_torch")
    except ImportError as error:
        raise ImportError(f"the cohort backend needs its extension ({error}); {_BUILD}") from None
    if extension.torch_version != str(torch.__version__):
        raise ImportError(
            f"cohort_torch was built for PyTorch {extension.torch_version}, "
            f"not {torch.__version__}; {_BUILD}"
        )
    return extension


class Owner:
    """The Cohort groups behind one process group. The extension calls its public methods."""

    def __init__(
        self, registry: Registry, group: Group, spec: GroupSpec, owners: dict[Any, "Owner"]
    ) -> None:
        self.registry, self.group, self.spec, self.owners = registry, group, spec, owners
        self.pairs: dict[int, Group] = {}
        self.timeout: float | None = None  # PyTorch's, unless the registry has a deadline for all.
        device = registry.info().device if group.backend == "nccl" else None
        self.backend = _extension().make_backend(
            group._address,
            -1 if device is None else device,
            spec.options.high_priority_stream,
            self,
        )
        owners[self.backend] = self

    def shutdown(self) -> None:
        # Raising would leave PyTorch's own tables half cleared.
        report = release([self])
        if not report.clean:
            logging.getLogger(NAME).error("destroying group %r: %s", self.group.name, report)

    def abort(self) -> None:
        self.registry.abort(f"process group {self.group.name!r} was aborted")
        release([self], orderly=False)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        for group in (self.group, *self.pairs.values()):
            group.set_collective_deadline(seconds)

    def connect(self) -> None:
        if self.registry.options.lazy and self.group.size > 1:
            self.group.barrier()

    def pair(self, peer: int) -> int:
        if peer not in self.pairs:
            members = sorted(self.group.members[rank] for rank in (self.group.rank, peer))
            name = f"{self.group.name}:{members[0]}-{members[1]}"
            options = dataclasses.replace(self.spec.options, sharp=False, nvls_priority=-1)
            self.pairs[peer] = self.registry.new_group(
                members, GroupSpec(name=name, options=options)
            )
            if self.timeout:
                self.set_timeout(self.timeout)
        return self.pairs[peer]._address

    def split(self, ranks: Sequence[int], timeout: float) -> Any:
        members = [self.group.members[rank] for rank in ranks]
        spec = GroupSpec(name=f"{self.group.name}:split", options=self.spec.options)
        child = self.add(members, spec, timedelta(seconds=timeout))
        child.connect()
        return child.backend

    def add(self, members: Sequence[int], spec: GroupSpec, timeout: timedelta) -> "Owner":
        if list(members) != sorted(members):
            raise Error(f"ranks must ascend, unlike {list(members)}", Code.INVALID_ARGUMENT)
        if timeout <= timedelta(0):
            raise Error(f"timeout is {timeout}; it must be above zero", Code.INVALID_ARGUMENT)
        child = Owner(self.registry, self.registry.new_group(members, spec), spec, self.owners)
        child.take_timeout(timeout)
        return child

    def take_timeout(self, timeout: timedelta) -> None:
        if self.registry.options.collective_deadline is None:
            self.set_timeout(timeout.total_seconds())


def live_root() -> Owner | None:
    """First ends a root that PyTorch has dropped without a word.

    That happens when init_process_group fails after making it, and under PyTorch's debug wrapper.
    """
    if _root and not any(map(is_root, dist.distributed_c10d._world.pg_map)):
        _root.abort()
    return _root


def create_backend(request: Any, options: Any) -> Any:
    """What PyTorch calls on each member of a new group, with the caller's pg_options."""
    global _root
    members = list(request.global_ranks_in_group)
    if root := live_root():
        if not members or isinstance(options, Options):
            raise Error(
                "there is a cohort registry already; destroy its process groups first",
                Code.FAILED_PRECONDITION,
            )
        spec = spec_of(options)
        spec = dataclasses.replace(spec, name=spec.name or request.group_id)
        return root.add(members, spec, request.timeout).backend
    if members and members != list(range(dist.get_world_size())):
        raise Error(
            "the first cohort group must span all ranks: use the backend in init_process_group, "
            'or call new_group(backend="cohort") first',
            Code.FAILED_PRECONDITION,
        )
    spec = GroupSpec() if isinstance(options, Options) else spec_of(options)
    made = _open_registry(request, options if isinstance(options, Options) else Options())
    try:
        _root = Owner(made, made.default(), spec, {})
    except BaseException as error:
        made.abort(f"the default group could not be made: {error}")
        made.close()
        raise
    _root.take_timeout(request.timeout)
    return _root.backend


def _open_registry(request: Any, options: Options) -> Registry:
    extension = _extension()
    rank, size = request.group_rank, request.group_size
    options = dataclasses.replace(options, deadline=options.deadline or request.timeout)
    if options.backend == "host" or (options.backend == "auto" and not torch.cuda.device_count()):
        # Host groups are cheap, and a lazy one could not begin with a message between two members.
        made = Registry(mpi_bootstrap(), dataclasses.replace(options, backend="host", lazy=False))
        if (made.rank, made.size) != (rank, size):
            message = (
                f"this is rank {rank} of {size} to PyTorch but {made.rank} of {made.size} to MPI; "
                "without a GPU the cohort backend needs mpirun, and its numbering of the ranks"
            )
            made.abort(message)
            made.close()
            raise Error(message, Code.FAILED_PRECONDITION)
    else:
        options = dataclasses.replace(
            options,
            backend="nccl",
            device=_device() if options.device is None else options.device,
            lazy=options.lazy is not False,
        )
        store = request.store
        made = Registry(Bootstrap(lambda: extension.store_bootstrap(store, rank, size)), options)
    made._outlives_tests = True
    return made


def _device() -> int:
    """Many programs call set_device only after init_process_group."""
    if not torch.cuda.is_initialized() and os.environ.get("LOCAL_RANK", "").isdigit():
        return int(os.environ["LOCAL_RANK"]) % int(torch.cuda.device_count())
    return int(torch.cuda.current_device())


def spec_of(options: Any) -> GroupSpec:
    """pg_options as a GroupSpec. Those of PyTorch's NCCL backend carry over."""
    if options is None or isinstance(options, GroupSpec):
        return options or GroupSpec()
    if not hasattr(options, "is_high_priority_stream"):
        raise TypeError(f"pg_options must be a cohort.GroupSpec, not {type(options).__name__}")
    config = getattr(options, "config", None)

    def number(name: str) -> int | None:
        value = getattr(config, name, _UNSET)
        return None if value == _UNSET else int(value)

    return GroupSpec(
        options=GroupOptions(
            min_ctas=number("min_ctas"),
            max_ctas=number("max_ctas"),
            cga_cluster_size=number("cga_cluster_size"),
            net_name=getattr(config, "net_name", None) or "",
            high_priority_stream=options.is_high_priority_stream,
        )
    )


def release(owners: Sequence[Owner], *, orderly: bool = True) -> Report:
    """Releases their groups in one call, and with the root everything."""
    global _root
    ending = _root if _root in owners else None
    groups = []
    report = Report()
    for owner in list(ending.owners.values()) if ending else owners:
        if owner.owners.pop(owner.backend, None):
            try:
                owner.backend.close(orderly and not owner.group.stale)
            except dist.DistBackendError as error:
                report += Report(error=Error(str(error), Code.ABORTED))
            groups += [it for it in (owner.group, *owner.pairs.values()) if not it.stale]
    if ending:
        _root = None
        return report + ending.registry.close()
    return report + owners[0].registry.release(groups) if groups else report


def owner_of(group: Any) -> Owner | None:
    """None unless it is a live process group on Cohort."""
    for device in getattr(group, "_device_types", ()):
        backend = group._get_backend(device)
        if _root and (owner := _root.owners.get(getattr(backend, "wrapped_pg", backend))):
            return owner
    return None


def is_root(group: Any) -> bool:
    return _root is not None and owner_of(group) is _root


def registry() -> Registry:
    """The registry behind PyTorch's groups, to attach things to them or to look inside."""
    if _root is None:
        raise Error('no group uses the "cohort" backend yet', Code.FAILED_PRECONDITION)
    return _root.registry


def group_of(group: Any = None) -> Group:
    """The Cohort group behind a process group, or behind the default one."""
    owner = owner_of(dist.group.WORLD if group is None else group)
    if owner is None:
        raise Error('that is not a live group of the "cohort" backend', Code.NOT_FOUND)
    return owner.group


def ensure_root(options: Options | None = None, timeout: timedelta | None = None) -> None:
    """Lets Cohort make groups although the default group is another backend's. Collective."""
    if live_root() is None:
        with unbound():
            dist.new_group(backend=NAME, pg_options=options, timeout=timeout, group_desc=NAME)


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Hides the default group's device_id from new_group.

    Given one, it connects each group at once, and has the ranks outside a group split the default
    group's NCCL communicator, which the members of a Cohort group never join.
    """
    world = dist.distributed_c10d._get_default_group()
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device
