"""Puts the backend's calls into the dumps of PyTorch's flight recorder. See recorder.h."""

import heapq
import json
import logging
import operator
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from cohort import _patching
from cohort.errors import Code, Error
from cohort.torch import _extension

Dump = dict[str, Any]
Entry = dict[str, Any]

log = logging.getLogger("cohort")
_TIMES = ("time_discovered_started_ns", "time_discovered_completed_ns")
_created = operator.itemgetter("time_created_ns")
_writing = threading.Lock()
# The pickle dump that has the groups on GPUs, under True, and the one that has those on the host.
_dumps: dict[bool, "_Dumper"] = {}
_began = 0  # When the record was last cleared.
nccl_version = ""


def take_capacity() -> None:
    """From PyTorch's variables, which Megatron sets just before it makes the default group."""
    name, text = _variable("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    try:
        capacity = int(text or (0 if torch.__version__.startswith("2.9.") else 2000))
    except ValueError:
        message = f"{name} is {text!r}; give the number of calls to record, or 0"
        raise Error(message, Code.INVALID_ARGUMENT) from None
    _extension.load().set_record_capacity(min(max(capacity, 0), sys.maxsize))


def _variable(*names: str) -> tuple[str, str]:
    """The first that is set, and its value."""
    return next(((it, os.environ[it]) for it in names if os.environ.get(it)), ("", ""))


def clear() -> None:
    global _began
    _began = time.time_ns()
    if _extension.is_loaded():
        _extension.load().clear_record()


class _Dumper:
    """Stands in for a pair of PyTorch's functions, whose arguments' names it must keep."""

    def __init__(self, original: Callable[..., bytes]) -> None:
        self._original = original

    def as_pickle(
        self,
        original: Callable[..., bytes],
        includeCollectives: bool | None = None,
        includeStackTraces: bool | None = None,
        onlyActive: bool | None = None,
    ) -> bytes:
        if dump := self._joined(includeCollectives, includeStackTraces, onlyActive):
            return pickle.dumps(dump, protocol=2)
        return original(includeCollectives, includeStackTraces, onlyActive)

    def as_json(
        self,
        original: Callable[..., bytes],
        includeCollectives: bool | None = None,
        onlyActive: bool | None = None,
    ) -> bytes:
        if not (dump := self._joined(includeCollectives, False, onlyActive)):
            return original(includeCollectives, onlyActive)
        for status in dump["pg_status"].values():
            status.update({name: str(number) for name, number in status.items()})
        for entry in dump.get("entries", ()):
            entry.update({name: entry[name] or 0 for name in _TIMES})
        if not dump.get("entries"):
            dump.pop("entries", None)
        return json.dumps(dump, separators=(",", ":"), sort_keys=True).encode()

    def write(self, path: Path, *, stacks: bool, only_active: bool) -> None:
        dump = self.as_pickle(self._original, True, stacks, only_active)
        with _writing:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(dump)

    def _joined(self, entries: bool | None, stacks: bool | None, only_active: bool | None) -> Dump:
        """PyTorch's dump with Cohort's calls, or nothing if there are none."""
        entries = entries is None or entries
        stacks = bool(entries and (stacks is None or stacks))
        ours = _extension.load().recorded(stacks) if _extension.is_loaded() else []
        ours = [entry for entry in ours if _dumps[entry.pop("on_gpu")] is self]
        if not ours:
            return {}
        dump: Dump = pickle.loads(self._original(True, stacks, False))
        dump["comm_lib_version"] = dump.get("comm_lib_version") or nccl_version
        _add_groups(ours, dump)
        joined = _interleave(_since_clearing(dump.pop("entries")), ours)
        if entries:
            dump["entries"] = [it for it in joined if not only_active or it["state"] != "completed"]
        return dump


def _add_groups(entries: list[Entry], dump: Dump) -> None:
    """Lists the entries' groups in the dump, under numbers that PyTorch's own do not have."""
    first_id = 1 + max(map(int, dump["pg_status"]), default=-1)
    for entry in entries:
        name, description = entry["process_group"]
        ranks = entry.pop("ranks")
        entry["pg_id"] += first_id
        if (status := dump["pg_status"].get(str(entry["pg_id"]))) is None:
            dump["pg_config"][name] = {"name": name, "desc": description, "ranks": str(ranks)}
            status = dump["pg_status"][str(entry["pg_id"])] = {
                f"last_{step}_collective": -1 for step in ("enqueued", "started", "completed")
            }
        number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        status["last_enqueued_collective"] = number
        if entry["state"] == "completed":
            status["last_completed_collective"] = number


def _since_clearing(entries: list[Entry]) -> list[Entry]:
    """PyTorch keeps the calls of earlier default groups, whose subgroups had the same names."""
    recent = [entry for entry in entries if _created(entry) >= _began]
    if len(recent) == len(entries):
        return entries
    return [{**entry, "record_id": number} for number, entry in enumerate(recent)]


def _interleave(*rings: list[Entry]) -> list[Entry]:
    """The entries as one ring would have numbered them, since the analyzer aligns ranks by that.

    Once a ring has dropped entries, it would also have dropped what is older in the other.
    """
    dropped = [ring[0] for ring in rings if ring and ring[0]["record_id"] > 0]
    complete_from = max(map(_created, dropped), default=0)
    first_id = sum(entry["record_id"] for entry in dropped)
    merged = enumerate(heapq.merge(*rings, key=_created), first_id)
    return [{**it, "record_id": number} for number, it in merged if _created(it) >= complete_from]


def _is_set(name: str, default: bool) -> bool:
    """As PyTorch reads a switch."""
    text = os.environ.get(name, "").lower()
    return text in ("1", "t", "true", "y", "yes") if text else default


def write_after_fault(rank: int, *, on_gpu: bool) -> None:
    """Writes the file that the NCCL backend would, if the environment asks for one."""
    _, prefix = _variable("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    if not _is_set("TORCH_NCCL_DUMP_ON_TIMEOUT", default=bool(prefix)):
        return
    try:
        if not prefix:
            cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            prefix = f"{cache}/torch/comm_lib_trace_rank_"
        _dumps[on_gpu].write(
            Path(f"{prefix}{rank}"),
            stacks=_is_set("TORCH_INCLUDE_STACK_TRACE", default=True),
            only_active=_is_set("TORCH_INCLUDE_ONLY_ACTIVE", default=False),
        )
    except (OSError, RuntimeError) as error:
        log.error("rank %d: the flight record could not be written: %s", rank, error)


def _reset(original: Callable[[], None]) -> None:
    original()
    clear()


def install() -> None:
    """A PyTorch without NCCL has only the dumps that are named after no backend."""
    c10d = torch._C._distributed_c10d
    for on_gpu, name in (False, "_dump_fr_trace"), (True, "_dump_nccl_trace"):
        if hasattr(c10d, name):
            dumper = _Dumper(getattr(c10d, name))
            _patching.wrap(c10d, {name: dumper.as_pickle, f"{name}_json": dumper.as_json})
        _dumps[on_gpu] = dumper
    _patching.wrap(c10d, {"_reset_fr_recording_nccl": _reset})
