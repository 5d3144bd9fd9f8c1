"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ...ir import arithmetic as a
from ...ir.arithmetic import where
from ...ir.dtypes import FLOATS, DType
from ...ir.folding import splat
from ...ir.graph import Value
from ...ir.tensors import broadcast_shapes, broadcast_to, cast, elementwise, full, reshape
from ..registry import operator
from .operands import require_one_of

_SCALAR_OPS = {
    "Abs": "abs",
    "Add": "add",
    "And": "and",
    "Atan": "atan",
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Ceil": "ceil",
    "Cos": "cos",
    "Div": "div",
    "Equal": "eq",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Less": "lt",
    "LessOrEqual": "le",
    "Log": "log",
    "Log1p": "log1p",
    "Mul": "mul",
    "Neg": "neg",
    "Not": "not",
    "Or": "or",
    "Round": "round",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Sub": "sub",
    "Tanh": "tanh",
    "Where": "select",
    "Xor": "xor",
}
_VARIADIC_OPS = {"Max": "max", "Min": "min", "Sum": "add"}
# Before opset 7, these broadcast by their attributes.
BINARY_OPS = "Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"


def _chained(op: str) -> Callable[..., Value]:
    return lambda *xs: functools.reduce(functools.partial(elementwise, op), xs)


for _name, _op in _SCALAR_OPS.items():
    operator(_name, since=7 if _name in BINARY_OPS else 1)(functools.partial(elementwise, _op))
for _name, _op in _VARIADIC_OPS.items():
    operator(_name)(_chained(_op))

operator("Greater", since=7)(lambda x, y: x > y)
operator("GreaterOrEqual")(lambda x, y: x >= y)
operator("Reciprocal")(lambda x: 1 / x)
operator("Mean")(lambda *xs: _chained("add")(*xs) / len(xs))
operator("IsNaN")(a.is_nan)


@operator("Erf")
def erf(x: Value) -> Value:
    return a.erf(x) if x.dtype in FLOATS else cast(a.erf(cast(x, DType.f32)), x.dtype)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    result = full(x.shape, False, DType.bool)
    for wanted, infinity in ((detect_negative, -np.inf), (detect_positive, np.inf)):
        result = result | a.equal(x, infinity) if wanted else result
    return result


@operator("Sign")
def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -cast(x < 0, x.dtype), x))


@operator("Pow", since=7)
def power(x: Value, y: Value) -> Value:
    exponent = splat(y)
    if exponent is not None and float(exponent) in (1, 2, 3):
        return broadcast_to(_chained("mul")(*[x] * int(exponent)), broadcast_shapes(x.shape, y.shape))
    if exponent is not None and x.dtype in FLOATS and float(exponent) in (0.5, -0.5, -1):
        # Unlike a square root, a power gives -0 and -inf the results of their opposites.
        base = x if exponent == -1 else where(a.equal(x, -np.inf), np.inf, abs(a.sqrt(x)))
        return broadcast_to(base if exponent > 0 else 1 / base, broadcast_shapes(x.shape, y.shape))
    if x.dtype is y.dtype or not {x.dtype, y.dtype} & FLOATS:
        return a.power(x, y if x.dtype is y.dtype else cast(_modest(y), x.dtype))
    return cast(a.power(cast(x, DType.f64), cast(y, DType.f64)), x.dtype)


def _modest(exponent: Value) -> Value:
    """An integer that any type holds, and that gives the same power unless that overflows."""
    odd = exponent & 1
    return where(exponent > 127, odd + 126, where(exponent < 0, odd - 2, exponent))


@operator("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else a.maximum(x, cast(reshape(min, ()), x.dtype))
    return x if max is None else a.minimum(x, cast(reshape(max, ()), x.dtype))


@operator("BitShift")
def bit_shift(x: Value, places: Value, *, direction: str) -> Value:
    require_one_of("direction", direction, ("LEFT", "RIGHT"))
    return x << places if direction == "LEFT" else x >> places
