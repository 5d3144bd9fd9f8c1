"""The circular and hyperbolic functions that are made from simpler ones, in forms that do not cancel."""

from __future__ import annotations

import math

from ...ir.arithmetic import atan, cos, exp, expm1, log1p, sin, sqrt, where
from ...ir.graph import Value
from ..registry import operator
from .operands import widened

# From here on, 1 is lost beside the square of a number in every precision.
_HUGE = 2.0**28
# From here on, exp(-x) is lost beside exp(x).
_STEEP = 20


def _with_sign_of(x: Value, size: Value) -> Value:
    return where(x > 0, size, where(x < 0, -size, x))


def _half_exp(size: Value) -> Value:
    """Finite a little beyond where exp overflows."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def _log_beyond(size: Value, excess: Value) -> Value:
    """log(1 + excess), where that is log(2 * size) for a huge size, whose excess would overflow."""
    is_huge = size > _HUGE
    result = log1p(where(is_huge, size - 1, excess))
    return where(is_huge, result + math.log(2), result)


@operator("Tan")
@widened
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


@operator("Asin")
@widened
def asin(x: Value) -> Value:
    return atan(x / sqrt((1 - x) * (1 + x)))


@operator("Acos")
@widened
def acos(x: Value) -> Value:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


@operator("Sinh")
@widened
def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return _with_sign_of(x, where(abs(x) < _STEEP, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))))


@operator("Cosh")
@widened
def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return where(abs(x) < _STEEP, (grown + 1 / grown) * 0.5, _half_exp(abs(x)))


@operator("Asinh")
@widened
def asinh(x: Value) -> Value:
    return _with_sign_of(x, _log_beyond(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))))


@operator("Acosh")
@widened
def acosh(x: Value) -> Value:
    return where(x < 1, math.nan, _log_beyond(x, x - 1 + sqrt((x - 1) * (x + 1))))


@operator("Atanh")
@widened
def atanh(x: Value) -> Value:
    return _with_sign_of(x, log1p(2 * abs(x) / (1 - abs(x))) * 0.5)
