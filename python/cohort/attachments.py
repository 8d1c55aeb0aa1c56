"""Handles on what hangs on groups."""

from ctypes import c_void_p
from typing import Any

from cohort import _native
from cohort._memory import Memory, invalid, memory_of


class Attachment(_native.Handle):
    """A handle on something that hangs on groups. Dropping it releases nothing."""

    def __init__(self, address: int) -> None:
        super().__init__(address, "attachment_free")

    @property
    def stale(self) -> bool:
        return bool(_native.raw("attachment_is_stale", self))


class SymmetricBuffer(Attachment):
    """Memory of one size on each member of a group, as device addresses."""

    @property
    def local(self) -> int:
        return int(self._view().local)

    @property
    def peers(self) -> tuple[int, ...]:
        view = self._view()
        return _native.read_array(c_void_p, view.peers, view.peer_count)

    @property
    def multicast(self) -> int | None:
        """A store here reaches all members. None without multicast."""
        return int(self._view().multicast or 0) or None

    @property
    def size(self) -> int:
        return int(self._view().bytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """This rank's memory as bytes, for torch.as_tensor or CuPy. Drop those before it goes."""
        return {"data": (self.local, False), "shape": (self.size,), "typestr": "|u1", "version": 2}

    def _view(self) -> Any:
        return _native.get_struct("symmetric_get_view", "symmetric_view", self)


class Staging(Attachment):
    """A pool of pinned host buffers for copies to the device."""

    def copy(self, destination: Any, source: Any, *, stream: int = 0) -> None:
        """Queues the copy without synchronizing. `source` may be reused at once."""
        target, data = _gpu_memory(destination), memory_of(source, written=False)
        if data.on_gpu or data.size > target.size:
            raise invalid(f"the source must be host memory of at most {target.size} bytes")
        _native.call("staging_copy", self, target.address, data.address, data.size, stream)


def _gpu_memory(array: Any) -> Memory:
    data = memory_of(array, written=True)
    if not data.on_gpu:
        raise invalid("this call needs GPU memory")
    return data
