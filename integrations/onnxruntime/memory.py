"""Tensors in memory that someone else owns, known by an address or through DLPack."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...runtime import _native, dlpack
from ...runtime.signature import DTYPE_NAMES, numpy_dtype
from .errors import Misuse
from .gpu import GpuTensor

Tensor = np.ndarray | GpuTensor
HOST, GPU = (1, 0), (2, 0)
_PINNED_HOST, _MANAGED = (3, 0), (13, 0)
CODES = {name: code for code, name in DTYPE_NAMES.items()}
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type", ctypes.c_uint8 * 2),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_pointer_of(capsule, b"dltensor"))


def address_of(tensor: Tensor) -> int:
    return tensor.address if isinstance(tensor, GpuTensor) else tensor.ctypes.data


def host_array(address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object = None) -> np.ndarray:
    if 0 in shape:  # Its address may be null.
        return np.empty(shape, dtype)
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": f"|V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def borrow(lender: Any) -> Tensor:
    """The memory of a DLPack capsule, or of an object that gives one."""
    try:
        # With a stream named, the lender puts that stream after the work that makes the tensor.
        options = {"stream": dlpack.LEGACY_DEFAULT_STREAM} if dlpack.is_on_gpu(lender) else {}
        capsule = lender.__dlpack__(**options) if hasattr(lender, "__dlpack__") else lender
        tensor = _tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Misuse(f"cannot share a {type(lender).__name__} through DLPack: {error}") from None
    address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.rank])
    owner, device, (code, bits, lanes), is_dense = _native.borrow(capsule)
    name = next((name for name, type in dlpack.TYPES.items() if type == (code, bits) and lanes == 1), None)
    if name is None or not is_dense or device not in (HOST, _PINNED_HOST, GPU, _MANAGED):
        raise Misuse("a shared tensor must be contiguous, of one of ONNX's types, and on the CPU or the first GPU")
    wrap = host_array if device in (HOST, _PINNED_HOST) else GpuTensor
    return wrap(address, shape, numpy_dtype(CODES[name]), owner)


def lend(tensor: Tensor) -> object:
    """NumPy writes the capsule, for words that it never reads; then they get their true type and device."""
    if tensor.dtype.name not in dlpack.TYPES:
        raise BufferError(f"DLPack cannot hold {tensor.dtype.name}; use numpy()")
    words = host_array(address_of(tensor), tensor.shape, np.dtype(f"u{tensor.dtype.itemsize}"), tensor)
    described = _tensor_in(capsule := words.__dlpack__())
    described.type, described.device = dlpack.TYPES[tensor.dtype.name], GPU if isinstance(tensor, GpuTensor) else HOST
    return capsule
