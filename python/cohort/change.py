"""What a change of ranks has done. See docs/recovery.md."""

import ctypes
from dataclasses import dataclass

from cohort import _native
from cohort.report import Report, take_report


@dataclass(frozen=True, kw_only=True)
class Change:
    """pg/registry.h describes the fields."""

    rebuilt: bool
    place: int | None
    places: tuple[int, ...]
    spares: tuple[int, ...]
    lost: tuple[int, ...]
    left: tuple[int, ...]
    entered: tuple[int, ...]
    silence: float
    report: Report


def take_change(handle: int) -> Change:
    """Reads a cohort_change and frees it."""
    try:
        info = _native.get_struct("change_get_info", "change_info", handle)
        ranks = {
            name: _native.read_array(
                ctypes.c_int, getattr(info, name), getattr(info, f"{name}_count")
            )
            for name in ("places", "spares", "lost", "left", "entered")
        }
        return Change(
            rebuilt=info.rebuilt,
            place=info.place if info.place >= 0 else None,
            silence=info.silence_seconds,
            report=take_report(_native.get("change_get_report", handle)),
            **ranks,
        )
    finally:
        _native.raw("change_free", handle)
