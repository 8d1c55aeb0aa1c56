"""What happens to a registry, for Options.on_event and the logger "cohort.events"."""

import ctypes
import logging
from collections.abc import Callable
from dataclasses import dataclass

from cohort import _abi, _native
from cohort.errors import Error

_log = logging.getLogger("cohort.events")
_log.addHandler(logging.NullHandler())  # Or Python would print warnings unasked.


@dataclass(frozen=True)
class Event:
    """A lifecycle call that has returned, by its method's name, or one of pg/options.h's others."""

    time: float  # As time.time gives it.
    name: str
    group: str = ""
    ranks: tuple[int, ...] = ()
    cause: Error | None = None
    elapsed: float = 0.0

    def __str__(self) -> str:
        parts = [self.name]
        if self.group:
            parts.append(f"group {self.group!r}")
        if self.ranks:
            parts.append(f"ranks {list(self.ranks)}")
        if self.elapsed:
            parts.append(f"{self.elapsed:.3f} s")
        return ", ".join(parts) + (f": {self.cause}" if self.cause else "")


def read_event(address: int) -> Event:
    event = _abi.struct_at("event", address)
    return Event(
        event.unix_seconds,
        _native.decode(event.name),
        _native.decode(event.group),
        _native.read_array(ctypes.c_int, event.ranks, event.rank_count),
        _native.to_exception(event.cause) if event.cause else None,
        event.elapsed_seconds,
    )


def tell(event: Event, hook: Callable[[Event], object] | None) -> None:
    """A record's `event` attribute is the Event."""
    _log.log(logging.WARNING if event.cause else logging.INFO, "%s", event, extra={"event": event})
    try:
        if hook:
            hook(event)
    except Exception:
        _log.exception("on_event raised")
