"""Enough of CUDA for PyTorch for the CPU to run the backend's GPU paths on the simulator.

There are streams, events and tensors, but no kernels and no allocator.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
from pathlib import Path

import torch
from forked import Number
from torch.utils import cpp_extension, dlpack

_CUDA = 2  # To DLPack.


@functools.cache
def load():
    """Compiles it. Call it before the ranks are forked."""
    library = f"{os.environ['TMPDIR']}/cuda_shim.so"
    includes = [f"-isystem{it}" for it in cpp_extension.include_paths()]
    source = Path(__file__).with_suffix(".cpp")
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", "-o", library]
    subprocess.run([*command, *includes, source], check=True)
    ctypes.CDLL("libc10.so", os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    return ctypes.CDLL(library, os.RTLD_GLOBAL)


def install(device):
    load().shim_install(device)
    torch.cuda._lazy_init = lambda: None


class Tensor(Number):
    """A Number that is also a CUDA tensor, in `tensor`."""

    def __init__(self, value, device):
        super().__init__(value)
        capsule = dlpack.to_dlpack(torch.frombuffer(self.cell, dtype=torch.int32))
        find = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        fields = find(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(fields + 8)[:] = (
            _CUDA,
            device,
        )  # After the data's address.
        self.tensor = dlpack.from_dlpack(capsule)


@contextlib.contextmanager
def capture():
    """Makes a new stream current, and captures it into a graph, which it then destroys."""
    driver, stream, graph = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuStreamCreateWithPriority(ctypes.byref(stream), 1, 0) == 0
    load().shim_set_stream(stream)
    assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
    yield
    assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
    assert driver.cuGraphDestroy(graph) == 0
    load().shim_set_stream(None)
