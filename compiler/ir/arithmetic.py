"""The scalar operations, spelt the same way for one element (`Expr`) and for a whole tensor (`Value`)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from .dims import Dim


@dataclass(frozen=True)
class ScalarOp:
    """`meaning` defines the operation on NumPy arrays; `cost` is roughly its instructions."""

    meaning: Callable[..., Any]
    cost: int = 1
    is_test: bool = False


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _wide(function: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluated in float64, so that a folded constant hardly depends on the host's math library."""
    return lambda *args: function(*(arg.astype(np.float64) for arg in args))


def _power(base: np.ndarray, exponent: np.ndarray) -> Any:
    """Exact for integers. Beyond 127 only 0, 1 and -1 do not overflow, and they need only the parity."""
    if base.dtype.kind == "f":
        return _wide(np.power)(base, exponent)
    count = np.where((exponent < 0) | (exponent > 127), (exponent & 1) | 126, exponent)
    return np.where((exponent < 0) & (np.abs(base) > 1), 0, np.power(base, count))


# Integer division rounds towards zero. Both it and the remainder are 0 for a divisor of 0.
OPS = {
    "add": ScalarOp(np.add),
    "sub": ScalarOp(np.subtract),
    "mul": ScalarOp(np.multiply),
    "div": ScalarOp(_divide, 4),
    "rem": ScalarOp(np.fmod, 4),
    "fma": ScalarOp(_wide(lambda a, b, c: a * b + c)),
    "neg": ScalarOp(np.negative),
    "abs": ScalarOp(np.abs),
    "max": ScalarOp(np.maximum),
    "min": ScalarOp(np.minimum),
    "sqrt": ScalarOp(np.sqrt, 4),
    "floor": ScalarOp(np.floor),
    "ceil": ScalarOp(np.ceil),
    "round": ScalarOp(np.rint),
    "exp": ScalarOp(_wide(np.exp), 14),
    "expm1": ScalarOp(_wide(np.expm1), 18),
    "log": ScalarOp(_wide(np.log), 24),
    "log1p": ScalarOp(_wide(np.log1p), 30),
    "tanh": ScalarOp(_wide(np.tanh), 24),
    "erf": ScalarOp(_wide(np.vectorize(math.erf, otypes=[np.float64])), 24),
    "sin": ScalarOp(_wide(np.sin), 60),
    "cos": ScalarOp(_wide(np.cos), 60),
    "atan": ScalarOp(_wide(np.arctan), 30),
    "pow": ScalarOp(_power, 120),
    "and": ScalarOp(np.bitwise_and),
    "or": ScalarOp(np.bitwise_or),
    "xor": ScalarOp(np.bitwise_xor),
    "not": ScalarOp(np.invert),
    "shl": ScalarOp(np.left_shift),
    "shr": ScalarOp(np.right_shift),
    "eq": ScalarOp(np.equal, is_test=True),
    "lt": ScalarOp(np.less, is_test=True),
    "le": ScalarOp(np.less_equal, is_test=True),
    "select": ScalarOp(np.where),
}

A = TypeVar("A", bound="Arithmetic")
Number = float | Dim


class Arithmetic:
    """Python's operators. A number or a dim takes the type of the other operand; `==` stays identity."""

    __array_ufunc__ = None

    def apply(self, op: str, *args: Self | Number) -> Self:
        raise NotImplementedError

    def __add__(self, other: Self | Number) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Number) -> Self:
        return self.apply("add", self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply("mul", self, other)

    def __rmul__(self, other: Number) -> Self:
        return self.apply("mul", self, other)

    def __truediv__(self, other: Self | Number) -> Self:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self.apply("div", other, self)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __and__(self, other: Self | Number) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Self | Number) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.apply("xor", self, other)

    def __invert__(self) -> Self:
        return self.apply("not", self)

    def __lshift__(self, other: Self | Number) -> Self:
        return self.apply("shl", self, other)

    def __rshift__(self, other: Self | Number) -> Self:
        return self.apply("shr", self, other)

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply("lt", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply("le", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply("lt", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply("le", other, self)

    def __bool__(self) -> bool:
        raise TypeError("this is known only at run time: use `where`, or compare with None")


def _unary(op: str) -> Callable[[A], A]:
    return lambda x: x.apply(op, x)


def _binary(op: str) -> Callable[[A, A | Number], A]:
    return lambda x, y: x.apply(op, x, y)


sqrt = _unary("sqrt")
floor = _unary("floor")
ceil = _unary("ceil")
round_even = _unary("round")
exp = _unary("exp")
expm1 = _unary("expm1")
log = _unary("log")
log1p = _unary("log1p")
tanh = _unary("tanh")
erf = _unary("erf")
sin = _unary("sin")
cos = _unary("cos")
atan = _unary("atan")
power = _binary("pow")
remainder = _binary("rem")
maximum = _binary("max")
minimum = _binary("min")
equal = _binary("eq")


def fma(a: A, b: A | Number, c: A | Number) -> A:
    return a.apply("fma", a, b, c)


def where(condition: A, a: A | Number, b: A | Number) -> A:
    return condition.apply("select", condition, a, b)


def is_nan(x: A) -> A:
    return ~equal(x, x)


def clip(x: A, low: A | Number, high: A | Number) -> A:
    return minimum(maximum(x, low), high)
