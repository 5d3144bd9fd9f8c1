"""The first GPU as the interface needs it: whether there is one, and arrays in its memory that the caller holds."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import Misuse

_DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_NOT_INITIALIZED = 3
# The default stream, for which a run waits before it reads its feeds.
_STREAM = ctypes.c_void_p()


def _call(function: str, *arguments: Any) -> None:
    """Python's integers go as 64 bits."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise Misuse("there is no NVIDIA driver; install one, or use the CPU") from None
    result = getattr(driver, function)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments))
    if result == _NOT_INITIALIZED:
        raise Misuse("CUDA does not work after a fork from a process that has used it; start workers with 'spawn'")
    if result:
        raise Misuse(f"the GPU refused {function} (CUDA error {result}); check it and its free memory with nvidia-smi")


def is_offered() -> bool:
    """Whether there is a driver whose GPUs are not hidden. It does not start CUDA, which forked workers would lose."""
    try:
        _call("cuDriverGetVersion", ctypes.byref(ctypes.c_int()))
    except Misuse:
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _device() -> ctypes.c_int:
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), 0)
    return device


def architecture() -> int | None:
    """90 for sm_90, or None without a GPU."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        _call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, _device())
        _call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, _device())
    except Misuse:
        return None
    return 10 * major.value + minor.value


def obstacle() -> str | None:
    """Why this process cannot use a GPU."""
    try:
        if is_offered():
            _device()
    except Misuse as error:
        return str(error)
    return None if architecture() else "there is no NVIDIA GPU with a driver"


@contextlib.contextmanager
def _context() -> Iterator[None]:
    """Like the runtime, this never releases the primary context."""
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), _device())
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))


def _copy(direction: str, to: int, source: int, size: int) -> None:
    if size:
        with _context():
            _call(f"cuMemcpy{direction}Async_v2", to, source, size, _STREAM)
            _call("cuStreamSynchronize", _STREAM)


def _free(address: int) -> None:
    with _context():
        _call("cuCtxSynchronize")  # A borrower's work may be waiting on any stream, and cuMemFree need not wait.
        _call("cuMemFree_v2", address)


@dataclass(frozen=True, eq=False)
class GpuTensor:
    """Dense and row-major. `owner` keeps the memory alive."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = None

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuTensor:
        with _context():
            _call("cuMemAlloc_v2", ctypes.byref(address := ctypes.c_uint64()), math.prod(shape) * dtype.itemsize or 1)
        tensor = GpuTensor(address.value, shape, dtype)
        weakref.finalize(tensor, _free, address.value).atexit = False
        return tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def download(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        _copy("DtoH", array.ctypes.data, self.address, self.nbytes)
        return array

    def fill(self, source: GpuTensor | np.ndarray) -> None:
        """From as many elements of the same type."""
        if isinstance(source, GpuTensor):
            _copy("DtoD", self.address, source.address, self.nbytes)
        else:
            dense = np.ascontiguousarray(source)
            _copy("HtoD", self.address, dense.ctypes.data, self.nbytes)
