"""Gives Megatron-LM's process groups a teardown: call `enable()` once. See docs/pytorch.md."""

import dataclasses
import importlib
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Literal

import torch.distributed as dist

from cohort import _patching, _waiting
from cohort.errors import Code, Error
from cohort.layout import lane_of
from cohort.options import Options, choice
from cohort.report import Item, Report
from cohort.torch import Tracker, _backend, _extension, _wrappers
from cohort.torch._teardown import _destroy_groups, live_groups

Mode = Literal["cohort", "track"]

# The kind of group for each of Megatron's group_desc. Any other gets a communicator to itself.
_KINDS = {
    "GTP_WEIGHT_REMAT_GROUP": "gtp",
    "DATA_PARALLEL_GROUP_WITH_CP": "dp-cp",
    "INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP": "dp-cp-intra",
    "DATA_PARALLEL_GROUP": "dp",
    "DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "gtp-dp",
    "DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT": "gtp-dp-cp",
    "CONTEXT_PARALLEL_GROUP": "cp",
    "MODEL_PARALLEL_GROUP": "tp-pp",
    "TENSOR_MODEL_PARALLEL_GROUP": "tp",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "EMBEDDING_GROUP": "embedding",
    "POSITION_EMBEDDING_GROUP": "position-embedding",
    "TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP": "tp-dp-cp",
    "TENSOR_AND_DATA_PARALLEL_GROUP": "tp-dp",
    "TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tp-cp",
    "EXPERT_GTP_WEIGHT_REMAT_GROUP": "egtp",
    "EXPERT_MODEL_PARALLEL_GROUP": "ep",
    "EXPERT_TENSOR_PARALLEL_GROUP": "etp",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "etp-ep",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": "etp-ep-pp",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP": "etp-ep-egtp-pp",
    "EXPERT_DATA_PARALLEL_GROUP": "expert-dp",
    "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L0": "expert-dp-intra",
    "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L1": "expert-dp-inter",
    "EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": "egtp-expert-dp",
    "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP": "optimizer-instance",
}
_NUMBERED = {
    "HYBRID_DP_CP_GROUP_": "hybrid-dp-cp-",
    "HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L": "cp-level-",
}
# Megatron asks for SHARP by setting NCCL_COLLNET_ENABLE while it makes one of these.
_SHARP_KINDS = ("dp-cp", "expert-dp-inter")


def _kind_of(description: str | None) -> str | None:
    """The kind of group, such as "tp", that Megatron describes so."""
    numbered = re.fullmatch(r"(\D+)(\d+)", description or "")
    if numbered and numbered[1] in _NUMBERED:
        return _NUMBERED[numbered[1]] + numbered[2]
    return _KINDS.get(description or "")


def _backend_for(asked: str | None) -> str | None:
    """Cohort's stand-in for the backend that Megatron asks for, or None to leave that."""
    if asked is not None:
        return _backend.NAME if asked in ("nccl", _backend.NAME) else None
    if dist.get_backend() == "fake":  # Its peers do not exist.
        return None
    # A group inherits both halves of a default group that has one for each kind of tensor.
    halves = set(dist.get_backend_config().split(","))
    if "cpu:gloo" in halves and halves & {"cuda:nccl", f"cuda:{_backend.NAME}"}:
        return f"cpu:gloo,cuda:{_backend.NAME}"
    return _backend.NAME


class Adapter:
    """Stands in for the functions of Megatron's parallel_state that make and end groups."""

    def __init__(self, state: ModuleType, mode: Mode, options: Options | None) -> None:
        self.mode = mode
        self._state = state
        self._options = options
        self._options_changed = True
        self._on_demand = False
        self._keep_nccl: frozenset[str] = frozenset()
        self._on_unclean: Callable[[Report], object] | None = None
        self._tracker: Tracker | None = None
        self._wrappers = {
            "create_group": self._create_group,
            "initialize_model_parallel": self._initialize,
            "destroy_model_parallel": self._destroy,
        }
        if missing := [name for name in self._wrappers if not hasattr(state, name)]:
            raise AttributeError(f"{state.__name__} has no {missing[0]}; use a newer Megatron")
        self._originals: dict[str, Any] = {name: getattr(state, name) for name in self._wrappers}
        self._installed: dict[str, Any] = {
            name: _patching.like(self._originals[name], it) for name, it in self._wrappers.items()
        }
        self._create_signature = inspect.signature(state.create_group)
        _patching.swap(state, self._originals, self._installed)
        vars(state)["_cohort_adapter"] = self

    def disable(self) -> None:
        """Puts Megatron's own functions back. Destroy the groups first."""
        if vars(self._state).get("_cohort_adapter") is self:
            _patching.swap(self._state, self._installed, self._originals)
            del vars(self._state)["_cohort_adapter"]

    def spare(self, group: Any) -> None:
        """Keeps destroy_model_parallel from a group that was made since the initialization."""
        if self._tracker:
            self._tracker.spare(group)

    def _track(self) -> Tracker:
        """An initialization that was never destroyed ends with its default group."""
        if self._tracker is None or dist.group.WORLD not in self._tracker._spared:
            self._tracker = Tracker()
        return self._tracker

    def _create_group(self, *arguments: Any, **keywords: Any) -> Any:
        create = self._originals["create_group"]
        call = self._create_signature.bind(*arguments, **keywords)
        given = call.arguments
        self._track()
        kind = _kind_of(given.get("group_desc"))
        backend = _backend_for(given.get("backend"))
        if backend is None:
            return create(*arguments, **keywords)
        kept = self._keep_nccl & {kind, given.get("group_desc")}
        if kept or self.mode == "track":
            if kept and _backend.NAME in (given.get("backend") or dist.get_backend()):
                given["backend"] = backend.replace(_backend.NAME, "nccl")
            token = _wrappers.stays_on_nccl.set(True)
            try:
                return create(*call.args, **call.kwargs)
            finally:
                _wrappers.stays_on_nccl.reset(token)

        _backend.ensure_root(self._options, given.get("timeout"))
        spec = _backend.spec_of(given.get("pg_options"))
        sharp = kind in _SHARP_KINDS and os.environ.get("NCCL_COLLNET_ENABLE") == "1"
        given["backend"] = backend
        given["pg_options"] = dataclasses.replace(
            spec,
            name=spec.name or kind or given.get("group_desc") or "",
            lane=spec.lane or (lane_of(kind) if kind else ""),
            options=dataclasses.replace(spec.options, sharp=spec.options.sharp or sharp),
        )
        with _backend.unbound():
            return create(*call.args, **call.kwargs)

    def _initialize(self, *arguments: Any, **keywords: Any) -> Any:
        if self.mode == "cohort" and self._options_changed:
            self._options_changed = False
            self._apply_options()
        result = self._originals["initialize_model_parallel"](*arguments, **keywords)
        world = _backend.main_world()
        if self.mode == "cohort" and not self._on_demand and world and world.options.lazy:
            world.warm_up()
        return result

    def _apply_options(self) -> None:
        """Ends a registry that has other options, so that the next group makes a new one."""
        world = _backend.main_world()
        if world is None or (world.asked or Options()) == (self._options or Options()):
            return
        assert world.root
        root = next(filter(_backend.is_root, live_groups()))
        if root.group_desc != _backend.NAME:
            if self._options is None:
                return
            why = "the program made the registry; give them to its first group as pg_options"
        # All ranks must decide alike, and only some may be in a group that is still alive.
        elif world.root.group.stale or world.root.group.agree_on_replay(
            1 if len(world.groups()) == 1 else None
        ):
            dist.destroy_process_group(root)
            return
        else:
            self._options_changed = True
            why = "some cohort groups are still alive; destroy them before the next initialization"
        message = f"cohort.megatron.enable's options have no effect, since {why}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _destroy(self, *arguments: Any, **keywords: Any) -> Report:
        tracker, self._tracker = self._track(), None
        # Freeing a Gloo group waits up to 10 ms for each of its connections.
        slow = [it for it in tracker.groups() if dist.get_backend(it) == "gloo"]
        report = self._destroy_tracked(tracker, *arguments, **keywords)
        _waiting.drop_aside(slow)
        if not self._on_demand:
            _waiting.await_drops()
        return report

    def _destroy_tracked(self, tracker: Tracker, /, *arguments: Any, **keywords: Any) -> Report:
        groups = {group: (group.group_desc, dist.get_backend(group)) for group in tracker.groups()}
        try:
            # First, since Megatron frees things that need their groups.
            self._originals["destroy_model_parallel"](*arguments, **keywords)
        finally:
            left = set(tracker.groups())
            deadline = self._options.deadline if self._options else None
            with _extension.alarm_held():
                report = _destroy_groups(left, deadline, wait=not self._on_demand)
                self._forget()
        if self._on_unclean and not report.clean:
            self._on_unclean(report)
        by_megatron = [
            Item("torch-group", name, "", "released", str(backend))
            for group, (name, backend) in groups.items()
            if group not in left
        ]
        return Report(tuple(by_megatron)) + report

    def _forget(self) -> None:
        """Megatron leaves some globals set, and a Gloo group keeps its threads until dropped."""
        live = set(live_groups())

        def is_gone(value: Any) -> bool:
            return isinstance(value, dist.ProcessGroup) and value not in live

        for name, value in list(vars(self._state).items()):
            if is_gone(value) or (isinstance(value, list) and any(map(is_gone, value))):
                setattr(self._state, name, None)
            elif isinstance(value, dict) and any(map(is_gone, value.values())):
                value.clear()


def _checked_names(names: Iterable[str]) -> frozenset[str]:
    """Megatron writes each group_desc in capitals, and any other name must be a kind."""
    found = frozenset([names] if isinstance(names, str) else names)
    for name in sorted(found):
        numbered = name.rstrip("0123456789") in _NUMBERED.values()
        if not (name in _KINDS.values() or numbered or (name.isupper() and "_" in name)):
            kinds = ", ".join(_KINDS.values())
            message = f"keep_nccl has {name!r}; give Megatron's group_desc, or one of {kinds}"
            raise Error(message, Code.INVALID_ARGUMENT)
    return found


def enable(
    mode: Mode = "cohort",
    *,
    options: Options | None = None,
    parallel_state: ModuleType | None = None,
    on_demand: bool | None = None,
    keep_nccl: Iterable[str] | None = None,
) -> Adapter:
    """Makes destroy_model_parallel destroy every subgroup since the initialization, and report.

    With "cohort", Megatron's GPU groups come from Cohort, each in its lane; `options` are for the
    registry, unless init_process_group("cohort") has made it. With "track" they stay PyTorch's.
    So do those in `keep_nccl`, by kind, such as "tp", or by Megatron's group_desc.

    `on_demand` is for test suites: a group is connected at its first use, not by the
    initialization, and the destroy leaves NCCL's and Gloo's last steps to threads. With
    Options.keep_idle, the destroy leaves communicators idle for the next initialization.

    Call it on all ranks, before initialize_model_parallel. A further call changes the settings from
    the next initialization on, and leaves `on_demand` and `keep_nccl` unless it gives them.
    """
    choice("mode", mode, Mode)
    kept = None if keep_nccl is None else _checked_names(keep_nccl)
    state = parallel_state or importlib.import_module("megatron.core.parallel_state")
    adapter: Adapter | None = vars(state).get("_cohort_adapter")
    if adapter is None:
        adapter = Adapter(state, mode, options)
    adapter.mode, adapter._options, adapter._options_changed = mode, options, True
    if on_demand is not None:
        adapter._on_demand = on_demand
    if kept is not None:
        adapter._keep_nccl = kept
    return adapter
