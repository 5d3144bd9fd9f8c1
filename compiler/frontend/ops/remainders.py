"""The remainders of division, which are exact for floats too."""

from __future__ import annotations

import math

from ...ir import tensors as t
from ...ir.arithmetic import equal, maximum, minimum, remainder, where
from ...ir.dtypes import FLOATS, UNSIGNED, DType
from ...ir.graph import Value
from ...ir.routines import routine
from ...ir.scalars import Expr
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ..registry import operator
from .operands import require_one_of, require_same_type

_MANTISSA_BITS = 52
_SPARE_BITS = 11
_MAX_EXPONENT = 2047


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """The size of a float64 as a whole mantissa and a biased exponent."""
    bits = abs(x).bitcast(DType.u64)
    exponent = maximum(bits >> _MANTISSA_BITS, 1)
    return bits - ((exponent - 1) << _MANTISSA_BITS), exponent


def _float_remainder(x: Value, y: Value) -> Value:
    """C's fmod, by long division of the mantissas."""
    shape = t.broadcast_shapes(x.shape, y.shape)
    x, y = t.broadcast_to(x, shape), t.broadcast_to(y, shape)

    def fmod(k: KernelBuilder, dividends: Buffer, divisors: Buffer, result: Buffer) -> None:
        with k.parallel(x.tensor.size, 40) as position:
            a, b = (k.let(operand[position].cast(DType.f64)) for operand in (dividends, divisors))
            (dividend, high), (divisor, low) = _parts(a), _parts(b)
            rest, places = k.variable(dividend), k.variable(maximum(high, low) - low)
            with k.repeat(_MAX_EXPONENT // _SPARE_BITS + 1):
                shift = k.let(minimum(places.value, _SPARE_BITS))
                k.assign(rest, remainder(rest.value << shift, divisor))
                k.assign(places, places.value - shift)
                k.break_if(equal(places.value, 0))
            size = rest.value.cast(DType.i64).cast(DType.f64) * 2.0**-_MANTISSA_BITS
            size *= (low << _MANTISSA_BITS).bitcast(DType.f64)
            value = where(abs(a) < abs(b), a, where(a < 0, -size, size))
            k.store(result, position, where((abs(a) < math.inf) & (abs(b) > 0), value, math.nan))

    return routine(fmod, [x, y], [x.tensor])[0]


def modulo(x: Value, y: Value) -> Value:
    """Has the sign of `y`."""
    rest = _float_remainder(x, y) if x.dtype in FLOATS else remainder(x, y)
    if x.dtype in UNSIGNED:
        return rest
    if x.dtype in FLOATS:
        rest = where(equal(rest, 0), where(y < 0, -abs(rest), abs(rest)), rest)
    return where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


@operator("Mod")
def mod(x: Value, y: Value, *, fmod: int) -> Value:
    require_one_of("fmod", fmod, (0, 1))
    require_same_type(x, y)
    if not fmod:
        return modulo(x, y)
    return _float_remainder(x, y) if x.dtype in FLOATS else remainder(x, y)
