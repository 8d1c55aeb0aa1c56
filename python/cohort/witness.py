"""Counts what the driver and the process really hold, whoever asked for it."""

import ctypes
from collections.abc import Mapping, Sequence

from cohort import _native

_NO_COUNT = -(2**63)


class Witness:
    """Counts multicast objects, allocations, descriptors, threads and more; see docs/nvls.md.

    The driver's counts cover what was made since the witness was. They take CUPTI's one place for a
    subscriber, so close the witness before profiling. GPU memory in use is read from `device`.
    """

    def __init__(self, device: int | None = None) -> None:
        address = _native.get("witness_create", -1 if device is None else device)
        self._handle: _native.Handle | None = _native.Handle(address, "witness_free")
        resources = [
            _native.get_struct("resource_get", "resource", index)
            for index in range(_native.raw("resource_count"))
        ]
        # Of all that it can count, whether or not this machine lets it.
        self.names = tuple(_native.decode(resource.name) for resource in resources)
        self._totals = {_native.decode(it.name) for it in resources if it.cumulative}

    def __enter__(self) -> "Witness":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._handle = None

    def take(self) -> dict[str, int]:
        """The counts that are available now, by name."""
        if self._handle is None:
            raise ValueError("the witness is closed")
        counts = (ctypes.c_int64 * len(self.names))()
        _native.call("witness_take", self._handle, counts, len(counts))
        return {name: n for name, n in zip(self.names, counts, strict=True) if n != _NO_COUNT}

    def growth(self, samples: Sequence[Mapping[str, int]]) -> dict[str, float]:
        """What a cycle adds to each count that keeps growing, from a sample after each cycle.

        Warm-up, spikes and a high-water mark are not growth. Too few samples are an error.
        """
        growing = {}
        for index, name in enumerate(self.names):
            if name not in self._totals and all(name in sample for sample in samples):
                series = _native.array(ctypes.c_int64, (sample[name] for sample in samples))
                per_cycle = ctypes.c_double()
                _native.call("judge_growth", index, *series, ctypes.byref(per_cycle))
                if per_cycle.value:
                    growing[name] = per_cycle.value
        return growing
