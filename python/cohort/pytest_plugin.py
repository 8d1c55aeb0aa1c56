"""The `cohort_leaks` fixture and the flag --cohort. pytest finds them once Cohort is installed."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from cohort import _switch, _waiting
from cohort.registry import Registry, _verifiers, open_registries, teardown_listeners
from cohort.report import Item, Report
from cohort.witness import Witness

_MULTICAST = ("multicast_objects", "multicast_bindings")
_KEEP_IDLE = 32
_UNCLEAN = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    flags = parser.getgroup("cohort")
    flags.addoption("--cohort", action="store_true", help="run Megatron's groups on Cohort")
    for name, settings in _switch.FLAGS.items():
        flags.addoption(f"--cohort-{name}", **settings)


def pytest_configure(config: pytest.Config) -> None:
    names = [name.replace("-", "_") for name in _switch.FLAGS]
    given = {name: config.getoption(f"cohort_{name}") for name in names}
    if config.getoption("cohort") or any(given.values()):
        unclean = config.stash[_UNCLEAN] = []
        if given["keep_idle"] is None:
            given["keep_idle"] = _KEEP_IDLE

        def note(report: Report) -> None:
            unclean.append(f"{os.environ.get('PYTEST_CURRENT_TEST', 'outside tests')}: {report}")

        _switch.turn_on(**given, on_unclean=note)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if unclean := config.stash.get(_UNCLEAN, None):
        terminalreporter.section("Cohort: teardowns that were not clean")
        for line in unclean:
            terminalreporter.line(line)


class LeakCheck:
    """Compares the end of a test with its start. What Cohort spares or keeps is not a leak."""

    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        self._reports: list[Report] = []
        _settle()
        self._held = {registry: _holdings(registry) for registry in open_registries}
        self._torch_groups = _torch_subgroups()
        self._spared = _spared_slots()
        self._foreign_default = _foreign_default()
        counts = witness.take()
        self._multicast = {name: counts[name] for name in _MULTICAST if name in counts}
        self._watched: dict[str, int] = {}

    def watch(self, *names: str) -> None:
        """Also demands that these of the witness's counts end no higher than they are now.

        Call it after whatever starts threads or opens files for good, such as MPI or CUDA.
        """
        _settle()
        counts = self._witness.take()
        if missing := [name for name in names if name not in counts]:
            raise ValueError(f"cannot count {', '.join(missing)}; there are {', '.join(counts)}")
        self._watched.update({name: counts[name] for name in names})

    def repeat(self, cycle: Callable[[], object], cycles: int = 20) -> None:
        """Runs `cycle` many times, and fails if any of the witness's counts keeps growing."""
        samples = []
        for _ in range(cycles):
            cycle()
            _settle()
            if recorder := sys.modules.get("cohort.torch._recorder"):
                recorder.clear()  # A ring that is filling up is no leak.
            gc.collect()
            samples.append(self._witness.take())
        if growth := self._witness.growth(samples):
            amounts = ", ".join(f"{amount:g} {name}" for name, amount in growth.items())
            pytest.fail(f"each cycle leaks {amounts}", pytrace=False)

    def problems(self) -> list[str]:
        _settle()
        found = [f"a teardown was not clean: {it}" for it in self._reports if not it.clean]
        for registry in open_registries:
            if registry not in self._held and not registry._outlives_tests:
                found.append(f"a registry is still open, made at {registry._site}")
            added = _holdings(registry) - self._held.get(registry, Counter())
            found += [f"{kind} {name!r}, made at {site}" for kind, name, site in added.elements()]
        for group, name in _torch_subgroups().items():
            if group not in self._torch_groups:
                found.append(f"torch.distributed group {name}")
        limits = {**self._multicast_limits(), **self._watched}
        counts = self._witness.take()
        found += [
            f"{name} rose from {limit} to {counts[name]}"
            for name, limit in limits.items()
            if counts.get(name, limit) > limit
        ]
        return found

    def _multicast_limits(self) -> dict[str, int]:
        """What is spared may bind all its slots, some only at a collective in a later test."""
        if _foreign_default() not in (None, self._foreign_default):
            return {}  # Nobody tells what that one has bound.
        spared = _spared_slots()
        added = (spared - self._spared).total()
        return {name: max(had + added, spared.total()) for name, had in self._multicast.items()}


def _settle() -> None:
    """Waits for the teardowns that destroy_model_parallel has left to a thread."""
    _waiting.await_drops()
    for registry in open_registries:
        for pending in registry._unfinished:
            pending.result()


def _is_spared(registry: Registry, item: Item) -> bool:
    if item.outcome == "idle" or (item.kind == "communicator" and item.name.startswith("parent:")):
        return True
    default = registry._default
    if default is None or item.kind not in ("group", "communicator"):
        return False
    return item.name == default.name or item.groups == (default.name,)


def _holdings(registry: Registry) -> Counter[tuple[str, str, str]]:
    return Counter(
        (item.kind, item.name, item.site)
        for item in registry.inventory().items
        if item.outcome != "releasing" and not _is_spared(registry, item)
    )


def _torch_world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _torch_subgroups() -> dict[Any, str]:
    world = _torch_world()
    return {
        group: f"{name} ({group.group_desc}) of ranks {list(world.pg_group_ranks.get(group, ()))}"
        for group, name in (world.pg_names if world else {}).items()
        if group is not world.default_pg and group.group_desc != "cohort"
    }


def _spared_slots() -> Counter[tuple[Registry, str]]:
    """The most multicast slots that each default, parent or idle communicator can hold."""
    slots: Counter[tuple[Registry, str]] = Counter()
    for registry in open_registries:
        for item in registry.inventory().items:
            if _is_spared(registry, item):
                slots[registry, item.name] += item.slots
    return slots


def _foreign_default() -> int | None:
    """Stands for PyTorch's default group, if another backend makes its NCCL communicator."""
    world = _torch_world()
    group = world.default_pg if world else None
    return id(group) if group is not None and "nccl" in world.pg_backend_config[group] else None


@pytest.fixture
def cohort_leaks() -> Iterator[LeakCheck]:
    """Fails the test if it leaves a registry, a group, an attachment or multicast memory behind."""
    with Witness() as witness:
        check = LeakCheck(witness)
        teardown_listeners.append(check._reports.append)
        _verifiers.append(check)
        try:
            yield check
            _settle()
        finally:
            _verifiers.remove(check)
            teardown_listeners.remove(check._reports.append)
        problems = check.problems()
    if problems:
        pytest.fail("\n  ".join(["the test leaked:", *problems]), pytrace=False)
