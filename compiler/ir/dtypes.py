"""Element types."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np

from ...runtime.signature import numpy_dtype
from .lazy import cached_property


class DType(IntEnum):
    """Numbered as ONNX and the runtime number them. A type of under 8 bits takes a byte, as it does in NumPy.

    A string is a handle, as `strings` describes, so whatever moves integers moves strings.
    """

    f32 = 1
    u8 = 2
    i8 = 3
    u16 = 4
    i16 = 5
    i32 = 6
    i64 = 7
    string = 8
    bool = 9
    f16 = 10
    f64 = 11
    u32 = 12
    u64 = 13
    bf16 = 16
    f8e4m3fn = 17
    f8e4m3fnuz = 18
    f8e5m2 = 19
    f8e5m2fnuz = 20
    u4 = 21
    i4 = 22
    f4e2m1 = 23
    f8e8m0 = 24
    u2 = 25
    i2 = 26
    f6e2m3 = 27
    f6e3m2 = 28

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType:
        return DType.string if dtype.kind in "OSUT" else _BY_NUMPY[dtype]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(DType.i64 if self is DType.string else self)

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        """How many of its bits count."""
        return int(self.name[1]) if self in MINIFLOATS | SUB_BYTE_INTEGERS else 8 * self.bytes

    @cached_property
    def compute(self) -> DType:
        """The type of arithmetic on this one: half precision and the narrower types are only ever stored."""
        if self is DType.string:
            return DType.i64
        if self in SUB_BYTE_INTEGERS:
            return DType.i8 if self in SIGNED else DType.u8
        return DType.f32 if self in FLOATS and self.bytes < 4 else self

    def __str__(self) -> str:
        return self.name


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if dtype is not DType.string}
FLOAT8S = frozenset({DType.f8e4m3fn, DType.f8e4m3fnuz, DType.f8e5m2, DType.f8e5m2fnuz})
MINIFLOATS = FLOAT8S | {DType.f8e8m0, DType.f6e2m3, DType.f6e3m2, DType.f4e2m1}
FLOATS = MINIFLOATS | {DType.f16, DType.bf16, DType.f32, DType.f64}
SUB_BYTE_INTEGERS = frozenset({DType.i2, DType.u2, DType.i4, DType.u4})
SIGNED = frozenset({DType.i2, DType.i4, DType.i8, DType.i16, DType.i32, DType.i64})
UNSIGNED = frozenset({DType.u2, DType.u4, DType.u8, DType.u16, DType.u32, DType.u64})
INTEGERS = SIGNED | UNSIGNED


def value_range(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype in SIGNED:
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, 1 if dtype is DType.bool else (1 << dtype.bits) - 1


def float_info(dtype: DType) -> np.finfo:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def largest_finite(dtype: DType) -> float:
    return float(float_info(dtype).max)
