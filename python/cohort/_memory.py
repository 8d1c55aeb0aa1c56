"""Finds the address, length and element type of an array, without importing its library."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

from cohort.errors import Code, Error

# In the order of cohort_data_type.
TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
)
_FAMILIES = {"i": "int", "u": "uint", "f": "float"}
_FORMATS = {
    **dict.fromkeys("bhilq", "i"),
    **dict.fromkeys("BHILQ", "u"),
    **dict.fromkeys("efd", "f"),
}


@dataclass(frozen=True)
class Memory:
    address: int
    count: int
    element_size: int
    element: str
    on_gpu: bool
    owner: Any  # Keeps the memory in place.

    @property
    def size(self) -> int:
        return self.count * self.element_size

    @property
    def type(self) -> int:
        if self.element not in TYPES:
            raise invalid(f"elements of {self.element} are not supported; use {', '.join(TYPES)}")
        return TYPES.index(self.element)


def invalid(message: str) -> Error:
    return Error(message, Code.INVALID_ARGUMENT)


def memory_of(array: Any, *, written: bool) -> Memory:
    """Takes a PyTorch tensor, or what has the CUDA array interface or the buffer protocol."""
    if hasattr(array, "data_ptr"):
        _check(array.is_contiguous(), writable=True)
        if array.device.type not in ("cpu", "cuda"):
            raise invalid(f"a tensor on {array.device} cannot be used")
        element = str(array.dtype).removeprefix("torch.")
        size = array.element_size()
        return Memory(array.data_ptr(), array.numel(), size, element, array.is_cuda, array)
    if interface := getattr(array, "__cuda_array_interface__", None):
        address, read_only = interface["data"]
        _check(interface.get("strides") is None, writable=not (written and read_only))
        code, size = interface["typestr"], int(interface["typestr"][2:])
        element = _name(code[1], size) or code
        return Memory(address, math.prod(interface["shape"]), size, element, True, array)
    view = memoryview(array)
    _check(view.c_contiguous, writable=not (written and view.readonly))
    element = _name(_FORMATS.get(view.format.lstrip("@=<"), ""), view.itemsize) or repr(view.format)
    raw = ctypes.c_char * view.nbytes
    pinned = raw.from_buffer_copy(view) if view.readonly else raw.from_buffer(view)
    count = view.nbytes // view.itemsize
    return Memory(ctypes.addressof(pinned), count, view.itemsize, element, False, pinned)


def _name(family: str, size: int) -> str | None:
    return f"{_FAMILIES[family]}{8 * size}" if family in _FAMILIES else None


def _check(contiguous: bool, *, writable: bool) -> None:
    if not contiguous:
        raise invalid("the array is not contiguous; pass a contiguous copy")
    if not writable:
        raise invalid("the array is read-only, and the call would write to it")
