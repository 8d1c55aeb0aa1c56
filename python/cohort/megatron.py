"""Gives Megatron-LM's process groups a teardown: call `enable()` once. See docs/migrating.md."""

import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any, Literal

import torch.distributed as dist

from cohort.layout import lane_of
from cohort.options import Options, choice
from cohort.report import Item, Report
from cohort.torch import Tracker, _backend
from cohort.torch._teardown import live_groups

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
    """Stands in for the functions of Megatron's parallel_state that make, time and end groups."""

    def __init__(self, state: ModuleType, mode: Mode, options: Options | None) -> None:
        self.mode = mode
        self._state = state
        self._options = options
        self._tracker: Tracker | None = None
        self._wrappers = {
            "create_group": self._create_group,
            "initialize_model_parallel": self._initialize,
            "destroy_model_parallel": self._destroy,
        }
        if missing := [name for name in self._wrappers if not hasattr(state, name)]:
            raise AttributeError(f"{state.__name__} has no {missing[0]}; use a newer Megatron")
        if hasattr(state, "update_pg_timeout"):
            self._wrappers["update_pg_timeout"] = self._update_timeout
        self._originals: dict[str, Any] = {name: getattr(state, name) for name in self._wrappers}
        self._installed: dict[str, Any] = {
            name: _like(self._originals[name], wrapper) for name, wrapper in self._wrappers.items()
        }
        self._swap(self._originals, self._installed)
        vars(state)["_cohort_adapter"] = self

    def disable(self) -> None:
        """Puts Megatron's own functions back. Destroy the groups first."""
        if vars(self._state).get("_cohort_adapter") is self:
            self._swap(self._installed, self._originals)
            del vars(self._state)["_cohort_adapter"]

    def spare(self, group: Any) -> None:
        """Keeps destroy_model_parallel from a group that was made since the initialization."""
        if self._tracker:
            self._tracker.spare(group)

    def _swap(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        """Also in modules that have already imported the functions by name."""
        for module in (self._state, *sys.modules.values()):
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")
                names.update({name: new[name] for name in old if names.get(name) is old[name]})

    def _track(self) -> Tracker:
        """An initialization that was never destroyed ends with its default group."""
        if self._tracker is None or dist.group.WORLD not in self._tracker._spared:
            self._tracker = Tracker()
        return self._tracker

    def _create_group(self, *arguments: Any, **keywords: Any) -> Any:
        create = self._originals["create_group"]
        call = inspect.signature(create).bind(*arguments, **keywords)
        given = call.arguments
        self._track()
        backend = _backend_for(given.get("backend")) if self.mode == "cohort" else None
        if backend is None:
            return create(*arguments, **keywords)

        _backend.ensure_root(self._options, given.get("timeout"))
        spec = _backend.spec_of(given.get("pg_options"))
        kind = _kind_of(given.get("group_desc"))
        sharp = kind in _SHARP_KINDS and os.environ.get("NCCL_COLLNET_ENABLE") == "1"
        given["backend"] = backend
        given["pg_options"] = dataclasses.replace(
            spec,
            name=spec.name or kind or given.get("group_desc") or "",
            lane=spec.lane or (lane_of(kind) if kind else ""),
            options=dataclasses.replace(spec.options, sharp=spec.options.sharp or sharp),
        )
        with _backend.unbound():
            group = create(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            # PyTorch chooses none for two halves unless one is NCCL's, and then warns of that.
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        return group

    def _initialize(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._originals["initialize_model_parallel"](*arguments, **keywords)
        root = _backend.live_root()
        if self.mode == "cohort" and root and root.registry.options.lazy:
            # Makes the communicators together, not each at its first use.
            root.registry.warm_up()
        return result

    def _update_timeout(self, timeout: timedelta, pg: Any = None) -> None:
        """The function of PyTorch's that Megatron calls passes over all but NCCL and Gloo."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Set timeout is now only supported")
            self._originals["update_pg_timeout"](timeout, pg)
        for group in self._state._global_process_group_list if pg is None else [pg]:
            if owner := _backend.owner_of(dist.group.WORLD if group is None else group):
                owner.set_timeout(timeout.total_seconds())

    def _destroy(self, *arguments: Any, **keywords: Any) -> Report:
        tracker, self._tracker = self._track(), None
        groups = {group: (group.group_desc, dist.get_backend(group)) for group in tracker.groups()}
        try:
            # First, since Megatron frees things that need their groups.
            self._originals["destroy_model_parallel"](*arguments, **keywords)
        finally:
            left = set(tracker.groups())
            report = tracker.destroy()
            self._forget()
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


def _like(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(*arguments, **keywords)

    return function


def enable(
    mode: Mode = "cohort",
    *,
    options: Options | None = None,
    parallel_state: ModuleType | None = None,
) -> Adapter:
    """Makes destroy_model_parallel destroy every subgroup since the initialization, and report.

    With "cohort", Megatron's GPU groups come from Cohort, each in its lane; `options` are for the
    registry, unless init_process_group("cohort") has made it. With "track" they stay PyTorch's.
    Call it on all ranks, before initialize_model_parallel. A further call changes the settings.
    """
    choice("mode", mode, Mode)
    state = parallel_state or importlib.import_module("megatron.core.parallel_state")
    adapter: Adapter | None = vars(state).get("_cohort_adapter")
    if adapter is None:
        return Adapter(state, mode, options)
    adapter.mode, adapter._options = mode, options
    return adapter
