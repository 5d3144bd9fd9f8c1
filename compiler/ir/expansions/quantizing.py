"""A cheaper form of the last steps of quantization: clipping a float, and casting it to a narrow integer."""

from __future__ import annotations

from ..arithmetic import equal, where
from ..dtypes import INTEGERS, DType, value_range
from ..scalars import Expr, truncated


def quantizing(x: Expr) -> Expr | None:
    """Integers that are widened again at once, as between two fused layers, are never narrowed."""
    if (word := _as_word(x)) is not None:
        return word.cast(x.dtype)
    return _as_word(x.args[0]) if x.op == "cast" and x.dtype is DType.i32 else None


def clipped_cast(x: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The value and the constants of cast(min(max(value, low), high)), where a narrow integer holds both of those."""
    if x.op != "cast" or x.dtype not in INTEGERS or x.dtype.bytes > 2:
        return None
    (clipped,), (least, most) = x.args, value_range(x.dtype)
    if clipped.dtype is not DType.f32 or clipped.op != "min" or clipped.args[0].op != "max":
        return None
    (value, low), high = clipped.args[0].args, clipped.args[1]
    return (value, low, high) if all(end.op == "const" and least <= end.attr <= most for end in (low, high)) else None


def _as_word(x: Expr) -> Expr | None:
    if (parts := clipped_cast(x)) is None:
        return None
    value, low, high = parts
    # Each of these is one instruction. They turn NaN into `low`, where a cast gives 0.
    raised = where(low < value, value, low)
    bounded = where(raised < high, raised, high)
    return truncated(bounded if low.attr == 0 <= high.attr else where(equal(value, value), bounded, 0))
