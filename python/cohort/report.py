"""What became of a rank's resources in a teardown, or what it holds now. See docs/reports.md."""

import contextlib
import ctypes
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from cohort import _abi, _native
from cohort.errors import Code, Error
from cohort.options import choice

Outcome = Literal["released", "aborted", "stranded", "held", "idle", "asleep", "releasing"]


@dataclass(frozen=True)
class Item:
    """One resource. `site` is where it was asked for, and `groups` are those that it serves."""

    kind: str
    name: str
    site: str
    outcome: Outcome
    detail: str = ""
    groups: tuple[str, ...] = ()
    bytes: int = 0
    slots: int = 0
    made_in: float = 0.0


@dataclass(frozen=True)
class Report:
    """Plain data, which can be pickled. Printing it gives the counts and each problem."""

    items: tuple[Item, ...] = ()  # In the order of release.
    forced: Error | None = None  # Why the teardown went by abort.
    error: Error | None = None  # The first release that failed, or why the call was refused.
    elapsed: float = 0.0
    # Under NvlsOptions.verify: the driver's count of multicast objects was compared, or why not.
    verified: bool = False
    unchecked: Error | None = None

    @property
    def clean(self) -> bool:
        """Whether no release failed and nothing is stranded. A forced teardown can be clean."""
        return self.error is None and not self.count(outcome="stranded")

    def count(self, kind: str | None = None, outcome: Outcome | None = None) -> int:
        return sum(kind in (None, it.kind) and outcome in (None, it.outcome) for it in self.items)

    def check(self) -> "Report":
        """Raises TeardownError unless it is clean."""
        if not self.clean:
            raise TeardownError(self)
        return self

    def to_json(self) -> str:
        return self._format("report_to_json")

    def __str__(self) -> str:
        return self._format("report_to_string")

    def __add__(self, later: "Report") -> "Report":
        return Report(
            self.items + later.items,
            self.forced or later.forced,
            self.error or later.error,
            self.elapsed + later.elapsed,
            (self.verified or later.verified) and not (self.unchecked or later.unchecked),
            self.unchecked or later.unchecked,
        )

    def _format(self, function: str) -> str:
        with contextlib.ExitStack() as owned:
            info = _abi.struct(
                "report_info",
                item_count=len(self.items),
                elapsed_seconds=self.elapsed,
                verified=self.verified,
            )
            for name in ("forced", "error", "unchecked"):
                if error := getattr(self, name):
                    setattr(info, name, _native.from_exception(error))
                    owned.callback(_native.raw, "error_free", getattr(info, name))
            names = [_native.array(ctypes.c_char_p, item.groups) for item in self.items]
            items = [
                _item_struct(item, *groups) for item, groups in zip(self.items, names, strict=True)
            ]
            pointers, _ = _native.array(ctypes.c_void_p, map(ctypes.addressof, items))
            handle = _native.get("report_create", info, pointers)
            owned.callback(_native.raw, "report_free", handle)
            return _native.get_text(function, handle)


class TeardownError(Error):
    """A teardown whose report is not clean."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report), report.error.code if report.error else Code.INTERNAL)
        self.report = report

    def __reduce__(self) -> Any:
        return TeardownError, (self.report,)


def _item_struct(item: Item, groups: Any, group_count: int) -> Any:
    return _abi.struct(
        "report_item",
        kind=_native.encode(item.kind),
        name=_native.encode(item.name),
        site=_native.encode(item.site),
        detail=_native.encode(item.detail),
        groups=ctypes.addressof(groups),
        group_count=group_count,
        bytes=item.bytes,
        made_in_seconds=item.made_in,
        outcome=choice("outcome", item.outcome, Outcome),
        slots=item.slots,
    )


def _read_items(handle: int, count: int) -> Iterable[Item]:
    for index in range(count):
        item = _native.get_struct("report_get_item", "report_item", handle, index)
        groups = _native.read_array(ctypes.c_char_p, item.groups, item.group_count)
        yield Item(
            kind=_native.decode(item.kind),
            name=_native.decode(item.name),
            site=_native.decode(item.site),
            outcome=get_args(Outcome)[item.outcome],
            detail=_native.decode(item.detail),
            groups=tuple(map(_native.decode, groups)),
            bytes=item.bytes,
            slots=item.slots,
            made_in=item.made_in_seconds,
        )


def take_report(handle: int) -> Report:
    """Reads a cohort_report and frees it."""
    try:
        info = _native.get_struct("report_get_info", "report_info", handle)
        return Report(
            tuple(_read_items(handle, info.item_count)),
            _native.to_exception(info.forced) if info.forced else None,
            _native.to_exception(info.error) if info.error else None,
            info.elapsed_seconds,
            info.verified,
            _native.to_exception(info.unchecked) if info.unchecked else None,
        )
    finally:
        _native.raw("report_free", handle)
