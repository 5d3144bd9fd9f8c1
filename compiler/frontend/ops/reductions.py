"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, exp, is_nan, log, remainder, sqrt, where
from ...ir.builder import check
from ...ir.dims import Index
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Expr
from ..registry import operator
from .axes import Axes, either, regroup
from .operands import axis_in

Reducer = Callable[[Value, list[int]], Value]


def _register(name: str, reducer: Reducer, needs_floats: bool = False, is_one_step: bool = False) -> None:
    """One step accumulates in the compute type by itself."""

    @operator(name)
    def reduction(x: Value, axes: Value | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        chosen = Axes(() if axes is None else axes, x.rank)
        if not chosen and not noop_with_empty_axes:
            chosen = Axes(range(x.rank), x.rank)
        wide = x.dtype if is_one_step else x.dtype.compute
        if needs_floats and x.dtype not in FLOATS:
            wide = DType.f64
        result = t.cast(_along(chosen, reducer, t.cast(x, wide)), x.dtype)
        return result if keepdims else chosen.squeeze(result)


def _along(axes: Axes, reducer: Reducer, x: Value) -> Value:
    if (constants := axes.constants) is not None:
        return reducer(x, constants)
    # Every axis appears twice, kept and reduced, and one of the two has an extent of 1.
    kept = [either(flag, 1, extent) for flag, extent in zip(axes.flags, x.shape, strict=True)]
    reduced = [either(flag, extent, 1) for flag, extent in zip(axes.flags, x.shape, strict=True)]

    def element(index: Index, data: Elements) -> Expr:
        return data[tuple(index[axis] + index[x.rank + axis] for axis in range(x.rank))]

    # With no axis known to be contiguous, a sum is one long chain, which would drift in float32.
    terms = t.generate(DType.f64 if x.dtype in FLOATS else x.dtype, kept + reduced, element, x)
    return regroup(reducer(terms, list(range(x.rank, 2 * x.rank))), kept)


def log_sum_exp(x: Value, axes: list[int]) -> Value:
    peak = t.reduce("max", x, axes)
    shift = where(abs(peak) < np.inf, peak, 0)
    return log(t.reduce("add", exp(x - shift), axes)) + shift


def _mean(x: Value, axes: list[int]) -> Value:
    """That of integers is rounded towards 0, and is exact even where their sum would overflow."""
    if x.dtype in FLOATS:
        return t.mean(x, axes)
    if x.dtype.bytes < 8:
        return t.mean(t.cast(x, DType.i64), axes)
    count = d.product(x.shape[axis] for axis in axes)
    rests = t.reduce("add", remainder(x, count), axes)
    whole, rest = t.reduce("add", x / count, axes) + rests / count, remainder(rests, count)
    return where((whole > 0) & (rest < 0), whole - 1, where((whole < 0) & (rest > 0), whole + 1, whole))


_register("ReduceSum", lambda x, axes: t.reduce("add", x, axes), is_one_step=True)
_register("ReduceProd", lambda x, axes: t.reduce("mul", x, axes), is_one_step=True)
_register("ReduceMax", lambda x, axes: t.reduce("max", x, axes), is_one_step=True)
_register("ReduceMin", lambda x, axes: t.reduce("min", x, axes), is_one_step=True)
_register("ReduceMean", _mean)
_register("ReduceL1", lambda x, axes: t.reduce("add", abs(x), axes))
_register("ReduceSumSquare", lambda x, axes: t.reduce("add", x * x, axes))
_register("ReduceL2", lambda x, axes: sqrt(t.reduce("add", x * x, axes)), needs_floats=True)
_register("ReduceLogSum", lambda x, axes: log(t.reduce("add", x, axes)), needs_floats=True)
_register("ReduceLogSumExp", log_sum_exp, needs_floats=True)


def position_of_extreme(op: str, x: Value, axis: int, last: bool = False) -> Value:
    """The axis stays. As in NumPy, a NaN is the extreme."""
    extent = x.shape[axis]
    is_extreme = equal(x, t.reduce(op, x, [axis]))
    is_extreme = is_extreme | is_nan(x) if x.dtype in FLOATS else is_extreme
    return t.reduce("max" if last else "min", where(is_extreme, t.iota(x.shape, axis), 0 if last else extent), [axis])


def _register_position(name: str, op: str) -> None:
    @operator(name)
    def position(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        axis = axis_in(axis, x.rank)
        check(d.less(0, x.shape[axis]), f"axis {axis} is empty, so it has no {op}imum")
        result = position_of_extreme(op, x, axis, bool(select_last_index))
        return result if keepdims else t.squeeze(result, [axis])


_register_position("ArgMax", "max")
_register_position("ArgMin", "min")
