"""Recognizes nvidia-resiliency-ext's in-process restart, which aborts only NCCL's backend."""

import sys
from types import FrameType

_RESTARTER = "AbortTorchDistributed"


def restarter_at_work() -> bool:
    """Whether any thread is inside the restarter's step that ends torch.distributed."""
    return any(map(_within_restarter, sys._current_frames().values()))


def _within_restarter(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_name == "__call__" and _RESTARTER in frame.f_globals:
            kinds = type(frame.f_locals.get("self")).__mro__
            if any(kind.__name__ == _RESTARTER for kind in kinds):
                return True
        frame = frame.f_back
    return False
