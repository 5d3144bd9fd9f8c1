"""Cheaper float32 forms for the hottest uses of the elementary functions: attention, GELU and the sigmoid."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..arithmetic import clip, fma, maximum, minimum, where
from ..dtypes import DType
from ..scalars import Expr, const, lift
from .elementary import EXP2

_BIAS, _MANTISSA_BITS = 127, 23
# Adding this rounds a number, and leaves it in the low bits as an exponent.
_LARGE = 1.5 * 2**_MANTISSA_BITS + _BIAS
_ONE = const(1, DType.f32)
_LOG2_E = float(const(math.log2(math.e), DType.f32).attr)
# log2(erfc(x)) / x. It keeps falling beyond 4, where it was fitted to.
_LOG2_ERFC = [-1.62791, -0.9183916, -0.14862187, 0.028612744, -0.0012454145, -0.0011636, 0.0003329434, -3.0154764e-05]


def _polynomial(x: Expr, coefficients: Sequence[Expr | float]) -> Expr:
    """By Estrin's scheme, whose chain of dependent operations is half as long as Horner's."""
    terms = [lift(coefficient, x.dtype) for coefficient in coefficients]
    paired = [fma(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)] + terms[-1:] * (
        len(terms) % 2
    )
    return paired[0] if len(paired) == 1 else _polynomial(x * x, paired)


def _two_to(whole: Expr, fraction: Expr) -> Expr:
    """`whole` has had `_LARGE` added. Where the result would be subnormal, it is 0."""
    return _polynomial(fraction, EXP2) * (whole.bitcast(DType.i32) << _MANTISSA_BITS).bitcast(DType.f32)


def _decay(x: Expr) -> Expr:
    """2**x for x <= 0."""
    bounded = maximum(x, -_BIAS)
    return _two_to(bounded + _LARGE, bounded - (bounded + _LARGE - _LARGE))


def softmax_weight(x: Expr) -> Expr:
    """exp(x) for x <= 0."""
    return _decay(x * _LOG2_E)


def _one_plus(function: str, x: Expr) -> Expr | None:
    """The y of 1 + function(y)."""
    if x.op != "add" or _ONE not in x.args:
        return None
    return next((term.args[0] for term in x.args if term.op == function), None)


def shortcut(x: Expr) -> Expr | None:
    if (y := _one_plus("erf", x)) is not None:
        # The heart of GELU is erfc(-y): one polynomial instead of two, and no cancellation.
        size = minimum(abs(y), 10)
        tail = _decay(size * _polynomial(size, _LOG2_ERFC))
        return where(y < 0, tail, 2 - tail)
    if x.op == "div" and x.args[0] is _ONE and (y := _one_plus("exp", x.args[1])) is not None:
        # A sigmoid needs neither the subnormal exponentials nor the last few before infinity.
        bounded = clip(y, -_BIAS / _LOG2_E, (_BIAS + 1) / _LOG2_E)
        whole = fma(bounded, _LOG2_E, _LARGE)
        fraction = fma(bounded, math.log2(math.e) - _LOG2_E, fma(bounded, _LOG2_E, _LARGE - whole))
        return 1 / (_two_to(whole, fraction) + 1)
    return None
