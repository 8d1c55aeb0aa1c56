"""Settings of registries and groups. pg/options.h says what each one does."""

import ctypes
import json
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, get_args

from cohort import _abi, _native
from cohort.errors import Code, Error
from cohort.events import Event

Backend = Literal["auto", "nccl", "host"]
Sharing = Literal["lanes", "all", "none"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)


@dataclass(frozen=True, kw_only=True)
class NvlsOptions:
    """How multicast slots are shared out."""

    slots: int = 128
    reserve: int = 0
    refuse_when_short: bool = False
    change_environment: bool = False
    probe: bool = True
    domain: str = ""
    verify: bool = False


@dataclass(frozen=True, kw_only=True)
class Options:
    """A registry's settings. Times are in seconds; None takes the default."""

    backend: Backend = "auto"
    sharing: Sharing = "lanes"
    device: int | None = None
    deadline: float | timedelta | None = None
    collective_deadline: float | timedelta | None = None
    # Called on the watchdog's thread. It may call dump and abort, but not close. If it raises, the
    # registry is aborted with that as the reason.
    on_fault: Callable[[Error], object] | None = None
    watch_streams: bool = True
    streams: Sequence[int] = ()
    nonblocking: bool = False
    connect: bool = False
    lazy: bool | None = None  # By default only under torch.distributed on GPUs.
    keep_idle: int = 0
    max_background: int = 4
    nvls: NvlsOptions = NvlsOptions()
    warm: bool = False
    contain_faults: bool = False
    watch_ranks: bool = False
    spares: int = 0
    secret: str = field(default="", repr=False)
    # Gets what also goes to the logger "cohort.events". What it raises is logged there.
    on_event: Callable[[Event], object] | None = None
    dump_folder: str | os.PathLike[str] = ""


@dataclass(frozen=True, kw_only=True)
class GroupOptions:
    """NCCL's settings for one group."""

    min_ctas: int | None = None
    max_ctas: int | None = None
    cga_cluster_size: int | None = None
    net_name: str = ""
    high_priority_stream: bool = False
    sharp: bool = False
    name: str = ""
    nvls_priority: int = 0
    cta_policy: int | Literal["default", "efficiency", "zero"] | None = None
    traffic_class: int | None = None
    nvls_ctas: int | None = None
    n_channels_per_net_peer: int | None = None
    nvlink_centric_sched: int | None = None
    graph_usage_mode: int | None = None
    num_rma_ctx: int | None = None
    max_p2p_peers: int | None = None
    graph_stream_ordering: int | None = None


@dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """A further group. Without a lane it has a communicator to itself."""

    name: str = ""
    lane: str = ""
    options: GroupOptions = GroupOptions()
    cpu: bool = False
    deferred: bool = False  # Where groups are lazy, members meet only at the first use.
    keep_order: bool = False  # Without it, the members are sorted.


def choice(name: str, value: str, allowed: Any) -> int:
    """The place of a value in a Literal, which is its number in C."""
    names = get_args(allowed)
    if value not in names:
        raise Error(f"{name} is {value!r}; give one of {', '.join(names)}", Code.INVALID_ARGUMENT)
    return names.index(value)


def _positive(name: str, value: Any) -> Any:
    """C takes zero for the default, so a zero that was meant cannot be passed on."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if number is not None and not number > 0:
        raise Error(f"{name} is {value}; it must be above zero", Code.INVALID_ARGUMENT)
    return number or 0


def options_struct(options: Options) -> tuple[Any, Any]:
    """The struct, and an array that it points to."""
    if "\0" in options.secret:  # The usual error would quote it.
        raise Error("the secret holds a zero character", Code.INVALID_ARGUMENT)
    streams, stream_count = _native.array(ctypes.c_void_p, options.streams)
    return _abi.struct(
        "options",
        backend=choice("backend", options.backend, Backend),
        sharing=choice("sharing", options.sharing, Sharing),
        deadline_seconds=_positive("deadline", options.deadline),
        collective_deadline_seconds=_positive("collective_deadline", options.collective_deadline),
        streams=ctypes.cast(streams, ctypes.c_void_p),
        stream_count=stream_count,
        nvls_domain=_native.encode(options.nvls.domain),
        device=_native.fit(options.device or 0),
        keep_idle=_native.fit(options.keep_idle),
        max_background=_native.fit(_positive("max_background", options.max_background)),
        nvls_slots=_native.fit(_positive("nvls.slots", options.nvls.slots)),
        nvls_reserve=_native.fit(options.nvls.reserve),
        has_device=options.device is not None,
        no_watch_streams=not options.watch_streams,
        nonblocking=options.nonblocking,
        connect=options.connect,
        lazy=bool(options.lazy),
        nvls_refuse_when_short=options.nvls.refuse_when_short,
        nvls_change_environment=options.nvls.change_environment,
        nvls_verify=options.nvls.verify,
        nvls_no_probe=not options.nvls.probe,
        warm=options.warm,
        contain_faults=options.contain_faults,
        watch_ranks=options.watch_ranks,
        spares=_native.fit(options.spares),
        secret=_native.encode(options.secret),
        dump_folder=_native.encode(os.fspath(options.dump_folder)),
    ), streams


def spec_struct(spec: GroupSpec) -> Any:
    options = spec.options
    # What the struct has no field for goes as text.
    fields = dict(_abi.struct("group_spec")._fields_)
    as_text = {k: v for k, v in vars(options).items() if v is not None and k not in fields}
    return _abi.struct(
        "group_spec",
        options=json.dumps(as_text, default=operator.index).encode() if as_text else None,
        name=_native.encode(spec.name),
        lane=_native.encode(spec.lane),
        net_name=_native.encode(options.net_name),
        communicator_name=_native.encode(options.name),
        min_ctas=_native.fit(_positive("min_ctas", options.min_ctas)),
        max_ctas=_native.fit(_positive("max_ctas", options.max_ctas)),
        cga_cluster_size=_native.fit(options.cga_cluster_size or 0),
        nvls_priority=_native.fit(options.nvls_priority),
        has_cga_cluster_size=options.cga_cluster_size is not None,
        high_priority_stream=options.high_priority_stream,
        sharp=options.sharp,
        cpu=spec.cpu,
        deferred=spec.deferred,
        keep_order=spec.keep_order,
    )
