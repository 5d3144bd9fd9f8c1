"""Operations that have no instruction, written in those that do."""

from __future__ import annotations

from ..arithmetic import equal, where
from ..dtypes import FLOATS, DType
from ..encodings import decode, encode
from ..scalars import Expr, const
from . import elementary


def expand(x: Expr, has_half_conversions: bool) -> Expr | None:
    if x.op == "pow" and x.dtype not in FLOATS:
        return _integer_power(*x.args)
    if x.op in elementary.FUNCTIONS:
        return elementary.FUNCTIONS[x.op](*x.args)
    return _storage_cast(x.args[0], x.dtype, has_half_conversions) if x.op == "cast" else None


def _storage_cast(x: Expr, to: DType, has_half_conversions: bool) -> Expr | None:
    """To or from a type that is only stored, by way of its compute type."""
    stored = x.dtype if to.compute is to else to
    if stored.compute is stored:
        return None
    if stored.compute not in (x.dtype, to):
        return x.cast(stored.compute).cast(to)
    if stored is DType.f16 and has_half_conversions:
        return None
    return encode(x, to) if stored is to else decode(x)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. Beyond 127 only 0, 1 and -1 do not overflow, and they need only the parity."""
    count = where((exponent < 0) | (exponent > 127), (exponent & 1) | 126, exponent)
    result, square = const(1, base.dtype), base
    for bit in range(7):
        result = where(equal(count & (1 << bit), 0), result, result * square)
        square = square * square
    return where((exponent < 0) & (abs(base) > 1), 0, result)
