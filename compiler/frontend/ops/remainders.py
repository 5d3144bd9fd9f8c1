"""The remainders of division, which are exact for floats too."""

from __future__ import annotations

import functools
import math

from ...ir import tensors as t
from ...ir.arithmetic import equal, floor, maximum, minimum, remainder, where
from ...ir.dims import Index
from ...ir.dtypes import FLOATS, UNSIGNED, DType
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from .operands import require_one_of, require_same_type

_MANTISSA_BITS = 52
_SPARE_BITS = 11
_MAX_EXPONENT = 2047
_QUOTIENT_BITS = 26
_SINGLE_RANGE_BITS = 128 + 149


def _parts(x: Expr) -> tuple[Expr, Expr]:
    """The size of a float64 as a whole mantissa and a biased exponent."""
    bits = abs(x).bitcast(DType.u64)
    exponent = maximum(bits >> _MANTISSA_BITS, 1)
    return bits - ((exponent - 1) << _MANTISSA_BITS), exponent


def _finished(x: Expr, y: Expr, size: Expr) -> Expr:
    value = where(abs(x) < abs(y), x, where(x < 0, -size, size))
    return where((abs(x) < math.inf) & (abs(y) > 0), value, math.nan)


def _single_remainder(index: Index, dividends: Elements, divisors: Elements) -> Expr:
    """In float64, a step is exact as long as its quotient is short."""
    x, y = dividends[index].cast(DType.f64), divisors[index].cast(DType.f64)

    def step(rest: Expr, places: int) -> Expr:
        divisor = abs(y) * 2.0**places
        return rest - floor(rest / divisor) * divisor

    by_steps = functools.reduce(step, reversed(range(0, _SINGLE_RANGE_BITS, _QUOTIENT_BITS)), abs(x))
    return _finished(x, y, when(abs(x) < abs(y) * 2.0**_QUOTIENT_BITS, step(abs(x), 0), by_steps))


def _float_remainder(x: Value, y: Value) -> Value:
    """C's fmod. For float64, by long division of the mantissas."""
    shape = t.broadcast_shapes(x.shape, y.shape)
    x, y = t.broadcast_to(x, shape), t.broadcast_to(y, shape)
    if x.dtype is not DType.f64:
        return t.generate(x.dtype, shape, _single_remainder, x, y)

    def fmod(k: KernelBuilder, dividends: Buffer, divisors: Buffer, result: Buffer) -> None:
        with k.parallel(x.tensor.size, 40) as position:
            a, b = (k.let(operand[position]) for operand in (dividends, divisors))
            (dividend, high), (divisor, low) = _parts(a), _parts(b)
            rest, places = k.variable(dividend), k.variable(maximum(high, low) - low)
            with k.repeat(_MAX_EXPONENT // _SPARE_BITS + 1):
                shift = k.let(minimum(places.value, _SPARE_BITS))
                k.assign(rest, remainder(rest.value << shift, divisor))
                k.assign(places, places.value - shift)
                k.break_if(equal(places.value, 0))
            size = rest.value.cast(DType.i64).cast(DType.f64) * 2.0**-_MANTISSA_BITS
            size *= (low << _MANTISSA_BITS).bitcast(DType.f64)
            k.store(result, position, _finished(a, b, size))

    return routine(fmod, [x, y], [x.tensor])[0]


def _remainder(x: Value, y: Value) -> Value:
    """Has the sign of `x`."""
    return _float_remainder(x, y) if x.dtype in FLOATS else remainder(x, y)


def modulo(x: Value, y: Value) -> Value:
    """Has the sign of `y`."""
    rest = _remainder(x, y)
    if x.dtype in UNSIGNED:
        return rest
    if x.dtype in FLOATS:
        rest = where(equal(rest, 0), where(y < 0, -abs(rest), abs(rest)), rest)
    return where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


@operator("Mod")
def mod(x: Value, y: Value, *, fmod: int) -> Value:
    require_one_of("fmod", fmod, (0, 1))
    require_same_type(x, y)
    return _remainder(x, y) if fmod else modulo(x, y)
