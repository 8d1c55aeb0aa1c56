"""Turns Cohort on for a program that does not know of it, for pytest and for the launcher."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cohort._patching import when_imported
from cohort.options import Options
from cohort.report import Report


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (name.strip() for name in text.split(","))))


# Each flag's settings for argparse, by its name after "--" or "--cohort-".
FLAGS: dict[str, dict[str, Any]] = {
    "track": {
        "action": "store_true",
        "help": "leave Megatron's groups on PyTorch's NCCL backend, and only destroy them",
    },
    "keep-nccl": {
        "type": _names,
        "default": (),
        "metavar": "KINDS",
        "help": "the same for these groups alone, such as tp,ep",
    },
    "warm-up": {
        "action": "store_true",
        "help": "connect every group at each initialization, as a capture on an unused one needs",
    },
    "keep-idle": {
        "type": int,
        "metavar": "N",
        "help": "keep so many communicators for the next initialization: 32 under pytest, else 0",
    },
    "all-groups": {
        "action": "store_true",
        "help": "also serve every other group that asks for NCCL, the default one too",
    },
}


def turn_on(
    *,
    track: bool,
    keep_nccl: tuple[str, ...],
    warm_up: bool,
    all_groups: bool,
    keep_idle: int | None,
    on_unclean: Callable[[Report], object],
    options: Options | None = None,
) -> None:
    """Imports neither PyTorch nor Megatron, since the program may have settings to make first."""

    def keep() -> None:
        from cohort.torch import _backend

        _backend.usual_options = Options(keep_idle=keep_idle or 0)

    def adapt(state: ModuleType) -> None:
        from cohort import megatron

        keep()
        megatron.enable(
            "track" if track else "cohort",
            options=options,
            parallel_state=state,
            on_demand=not warm_up,
            keep_nccl=keep_nccl,
        )._on_unclean = on_unclean

    def serve_all(_: ModuleType) -> None:
        from cohort.torch import _wrappers

        keep()
        _wrappers.serves_nccl = True

    if all_groups:
        when_imported("torch", serve_all)
    when_imported("megatron.core.parallel_state", adapt)
