"""Element types."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from ...runtime.signature import numpy_dtype


class DType(IntEnum):
    """Numbered as ONNX and the runtime number them."""

    f32 = 1
    u8 = 2
    i8 = 3
    u16 = 4
    i16 = 5
    i32 = 6
    i64 = 7
    bool = 9
    f16 = 10
    f64 = 11
    u32 = 12
    u64 = 13
    bf16 = 16

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        return _BY_NUMPY[dtype]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.value)

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def compute(self) -> DType:
        """The type of arithmetic on this one: half precision is only ever stored."""
        return DType.f32 if self in (DType.f16, DType.bf16) else self

    def __str__(self) -> str:
        return self.name


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType}
FLOATS = frozenset({DType.f16, DType.bf16, DType.f32, DType.f64})
SIGNED = frozenset({DType.i8, DType.i16, DType.i32, DType.i64})
UNSIGNED = frozenset({DType.u8, DType.u16, DType.u32, DType.u64})
INTEGERS = SIGNED | UNSIGNED


def value_range(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (0, 1) if dtype is DType.bool else (int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max))
