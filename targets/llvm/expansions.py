"""Operations that have no instruction, written in those that do."""

from __future__ import annotations

from ...compiler.ir.arithmetic import equal, is_nan, where
from ...compiler.ir.dtypes import FLOATS, DType
from ...compiler.ir.scalars import Expr, const
from . import vector_math
from .text import Features

_HALVES = (DType.f16, DType.bf16)


def expand(x: Expr, features: Features) -> Expr | None:
    if x.op == "pow" and x.dtype not in FLOATS:
        return _integer_power(*x.args)
    if x.op in vector_math.FUNCTIONS:
        return vector_math.FUNCTIONS[x.op](*x.args)
    if x.op != "cast" or not {x.dtype, x.args[0].dtype}.intersection(_HALVES):
        return None
    (source,) = x.args
    if DType.f32 not in (source.dtype, x.dtype):
        return source.cast(DType.f32).cast(x.dtype)
    if DType.bf16 in (source.dtype, x.dtype):
        return _to_bfloat(source) if x.dtype is DType.bf16 else (_bits(source) << 16).bitcast(DType.f32)
    if features.half_conversions:
        return None
    return _to_half(source) if x.dtype is DType.f16 else _from_half(source)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Beyond 127 only 0, 1 and -1 do not overflow, and they need only the parity."""
    count = where((exponent < 0) | (exponent > 127), (exponent & 1) | 126, exponent)
    result, square = const(1, base.dtype), base
    for bit in range(7):
        result = where(equal(count & (1 << bit), 0), result, result * square)
        square = square * square
    return where((exponent < 0) & (abs(base) > 1), 0, result)


def _bits(x: Expr) -> Expr:
    return x.bitcast(DType.u32) if x.dtype is DType.f32 else x.bitcast(DType.u16).cast(DType.u32)


def _rounded(bits: Expr, dropped: int) -> Expr:
    """To nearest, and to even in a tie."""
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _to_bfloat(x: Expr) -> Expr:
    return where(is_nan(x), (_bits(x) >> 16) | 0x40, _rounded(_bits(x), 16)).cast(DType.u16).bitcast(DType.bf16)


_REBIAS = (127 - 15) << 23


def _to_half(x: Expr) -> Expr:
    size = abs(x)
    # Adding one half lines a subnormal's bits up with the end of the mantissa, and rounds them.
    finite = where(size < 2**-14, _bits(size + 0.5) - 0x3F000000, _rounded(_bits(size) - _REBIAS, 13))
    magnitude = where(is_nan(x), 0x7E00, where(size < 65520, finite, 0x7C00))
    return (magnitude | ((_bits(x) >> 16) & 0x8000)).cast(DType.u16).bitcast(DType.f16)


def _from_half(x: Expr) -> Expr:
    magnitude = _bits(x) & 0x7FFF
    subnormal = _bits(magnitude.cast(DType.i32).cast(DType.f32) * 2**-24)
    normal = (magnitude << 13) + where(magnitude < 0x7C00, const(_REBIAS, DType.u32), 2 * _REBIAS)
    return (where(magnitude < 0x400, subnormal, normal) | ((_bits(x) & 0x8000) << 16)).bitcast(DType.f32)
