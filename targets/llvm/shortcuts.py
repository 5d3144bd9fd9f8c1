"""Cheaper float32 forms for the two hottest uses of the elementary functions, where only the absolute error counts."""

from __future__ import annotations

import math

from ...compiler.ir.arithmetic import maximum, where
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr, const
from .vector_math import _EXP2, _polynomial

_BIAS, _MANTISSA_BITS = 127, 23
# log2(erfc(x)) / x. It keeps falling beyond 4, where it was fitted to.
_LOG2_ERFC = [-1.62791, -0.9183916, -0.14862187, 0.028612744, -0.0012454145, -0.0011636, 0.0003329434, -3.0154764e-05]


def _two_to(x: Expr) -> Expr:
    """For x <= 0, with 0 in place of the subnormals. Adding a large number leaves the exponent in the low bits."""
    bounded, large = maximum(x, -_BIAS), 1.5 * 2**_MANTISSA_BITS + _BIAS
    shifted = bounded + large
    scale = (shifted.bitcast(DType.i32) << _MANTISSA_BITS).bitcast(DType.f32)
    return _polynomial(bounded - (shifted - large), _EXP2) * scale


def softmax_weight(x: Expr) -> Expr:
    """exp(x) for x <= 0."""
    return _two_to(x * math.log2(math.e))


def shortcut(x: Expr) -> Expr | None:
    """1 + erf(y), the heart of GELU, is erfc(-y): one polynomial instead of two, and no cancellation."""
    if x.op != "add" or x.dtype is not DType.f32 or const(1, DType.f32) not in x.args:
        return None
    for (y,) in (term.args for term in x.args if term.op == "erf"):
        tail = _two_to(abs(y) * _polynomial(abs(y), _LOG2_ERFC))
        return where(y < 0, tail, 2 - tail)
    return None
