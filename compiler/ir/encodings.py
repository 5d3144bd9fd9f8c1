"""Conversions between the types that are only stored and their compute types, in integer arithmetic.

They round to nearest, and treat what is out of range as NumPy's `astype` does.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from .arithmetic import equal, is_nan, maximum, where
from .dtypes import SUB_BYTE_INTEGERS, DType, float_info
from .scalars import Expr, const

_MANTISSA, _BIAS = 23, 127


@dataclass(frozen=True)
class _Format:
    """Codes leave out the sign. `overflow` is that of infinity where there is one, else of NaN or the largest."""

    mantissa: int
    bias: int
    sign: int
    largest: int
    overflow: int
    nan: int
    has_infinity: bool
    has_nan: bool

    @property
    def rebias(self) -> int:
        return (_BIAS - self.bias) << _MANTISSA

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa)


@cache
def _format(dtype: DType) -> _Format:
    info = float_info(dtype)
    with np.errstate(all="ignore"):
        ends = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype.numpy)
    largest, overflow, nan = ends.view(f"u{dtype.bytes}").tolist()
    values = ends.astype(np.float32)
    sign = 1 << dtype.bits - 1
    return _Format(info.nmant, 1 - info.minexp, sign, largest, overflow, nan, np.isinf(values[1]), np.isnan(values[2]))


def _unsigned(dtype: DType) -> DType:
    return DType[f"u{8 * dtype.bytes}"]


def _bits(x: Expr) -> Expr:
    return x.bitcast(_unsigned(x.dtype)).cast(DType.u32)


def encode(x: Expr, dtype: DType) -> Expr:
    if dtype is DType.string:
        return x.bitcast(dtype)
    if dtype in SUB_BYTE_INTEGERS:
        return (x & (1 << dtype.bits) - 1).bitcast(dtype)
    if dtype is DType.bf16:
        code = where(is_nan(x), (_bits(x) >> 16) | 0x40, _rounded(_bits(x), 16))
    elif dtype is DType.f8e8m0:
        # On the bits, since the least power is subnormal, and the vectors of armv7 compare that as 0.
        half = 1 << _MANTISSA - 1
        exponent = where(_bits(x) > half, (_bits(x) + half) >> _MANTISSA, 0)
        code = where(_bits(x) - 1 < 0x7F800000, exponent, 0xFF)
    else:
        code = _encode_float(x, _format(dtype))
    return code.cast(_unsigned(dtype)).bitcast(dtype)


def _rounded(bits: Expr, dropped: int) -> Expr:
    """To nearest, and to even in a tie."""
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _encode_float(x: Expr, to: _Format) -> Expr:
    size = abs(x)
    # Adding this lines a subnormal's bits up with the end of the mantissa, and rounds them.
    magic = const(to.least * 2**_MANTISSA, DType.f32)
    subnormal = _bits(size + magic) - _bits(magic)
    normal = _rounded(_bits(size) - to.rebias, _MANTISSA - to.mantissa)
    code = where(size < 2.0 ** (1 - to.bias), subnormal, normal)
    code = where(is_nan(x), to.nan, where(code > to.largest, to.overflow, code))
    signed = code | (_bits(x) >> 31) * to.sign
    # A format that spends the code of -0 on NaN has one zero.
    return where(equal(code, 0), code, signed) if to.has_nan and to.nan == to.sign else signed


def decode(x: Expr) -> Expr:
    if x.dtype is DType.string:
        return x.bitcast(DType.i64)
    if x.dtype in SUB_BYTE_INTEGERS:
        spare = 8 - x.dtype.bits
        return (x.bitcast(x.dtype.compute) << spare) >> spare
    code = _bits(x)
    if x.dtype is DType.bf16:
        return (code << 16).bitcast(DType.f32)
    if x.dtype is DType.f8e8m0:
        return where(equal(code, 0xFF), np.nan, maximum(code << _MANTISSA, 1 << _MANTISSA - 1).bitcast(DType.f32))
    return _decode_float(code, _format(x.dtype))


def _decode_float(code: Expr, source: _Format) -> Expr:
    magnitude = code & source.sign - 1
    subnormal = _bits(magnitude.cast(DType.i32).cast(DType.f32) * source.least)
    shifted = magnitude << _MANTISSA - source.mantissa
    size = where(magnitude < 1 << source.mantissa, subnormal, shifted + source.rebias)
    if source.has_nan:
        special = equal(code, source.nan) if source.nan == source.sign else magnitude > source.largest
        size = where(special, shifted | (0x7F800000 if source.has_infinity else 0x7FC00000), size)
    return (size | (code & source.sign) * (2**31 // source.sign)).bitcast(DType.f32)
