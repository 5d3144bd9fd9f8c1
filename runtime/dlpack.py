"""Other libraries' tensors, and arrays that stay on the GPU, exchanged through DLPack."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _native
from .errors import Unfit
from .signature import dtype_named

_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13
# The runtime's stream waits for this one before it reads an input.
LEGACY_DEFAULT_STREAM = 1
_FLOAT8S = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# DLPack's code and number of bits for each dtype. It packs the narrower types, which take a byte each here.
TYPES = {
    **{f"{kind}{bits}": (code, bits) for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"float8_{name}": (code, 8) for code, name in enumerate(_FLOAT8S, 10)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
}
_NAMES = {(code, bits, 1): name for name, (code, bits) in TYPES.items()}


def is_on_gpu(value: object) -> bool:
    try:
        return int(value.__dlpack_device__()[0]) in (_CUDA, _CUDA_MANAGED)  # type: ignore[attr-defined]
    except (AttributeError, BufferError, TypeError, ValueError):
        return False


def borrow(value: Any, dtype: np.dtype[Any]) -> object:
    """Of a tensor on the GPU, a view that the extension reads in place."""
    view, device, type, is_dense = _take(value, "a GPU array", stream=LEGACY_DEFAULT_STREAM)
    if device[0] not in (_CUDA, _CUDA_MANAGED) or device[1] != 0:
        raise Unfit(f"on device {device[1]}", "models run on the first GPU in CUDA_VISIBLE_DEVICES")
    if _NAMES.get(type) != dtype.name:
        raise Unfit(f"a GPU array of {_NAMES.get(type, 'another type')}", f"convert it to {dtype.name}")
    if not is_dense:
        raise Unfit("a GPU array that is not dense and row-major", "make it contiguous")
    return view


def view_on_host(value: Any) -> np.ndarray:
    """As `np.from_dlpack`, which lacks bfloat16 and the float8 types."""
    view, device, type, _ = _take(value, "a tensor")
    if device[0] not in (_CPU, _CUDA_PINNED):
        raise Unfit("a tensor on another device", "move it to the CPU")
    if type not in _NAMES:
        raise Unfit("a tensor of a type that no model takes", "convert it")
    return _native.as_array(view, dtype_named(_NAMES[type]))


def _take(value: Any, what: str, **options: int) -> tuple[object, tuple[int, int], tuple[int, int, int], bool]:
    try:
        return _native.borrow(value.__dlpack__(**options))
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unfit(f"{what} that cannot be shared", str(error)) from None


class GpuArray:
    """An output that is on the GPU. `torch.from_dlpack` and its kin take it without a copy."""

    def __init__(self, memory: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._memory, self._shape, self._dtype = memory, shape, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A run has finished when it returns, so the array is ready on any `stream`.

        Once every holder has let go, a run that reuses the memory first waits for their streams.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared on its GPU; copy it with the library that takes it")
        if self._dtype.name not in TYPES:
            raise BufferError(f"DLPack cannot hold {self._dtype.name} a byte each; feed the model NumPy arrays")
        return _native.lend(
            self._memory, self._shape, *TYPES[self._dtype.name], stream in (None, LEGACY_DEFAULT_STREAM)
        )

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        raise TypeError("this array is on the GPU; take it with from_dlpack, or feed the model NumPy arrays")

    def __repr__(self) -> str:
        return f"<{self._dtype.name}{list(self._shape)} on the GPU>"
