"""Pooling."""

from __future__ import annotations

from collections.abc import Callable

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, is_nan, power, sqrt, where
from ...ir.builder import refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.indexing import flatten, unflatten
from ...ir.integers import as_dim
from ...ir.primitives import Elements, Pool, Window
from ...ir.scalars import Expr, lift, when
from ..registry import operator
from .windows import Integers, slide

_MAX_UNROLLED_TAPS = 32


@operator("MaxPool")
def max_pool(
    x: Value,
    *, auto_pad: str, kernel_shape: list[int], outputs: int, ceil_mode: int = 0, storage_order: int = 0,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> list[Value]:  # fmt: skip
    window, _ = slide(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    result = t.emit(Pool("max", window), x)
    return [result] if outputs == 1 else [result, _positions_of(result, x, window, column_major=bool(storage_order))]


def _positions_of(peaks: Value, x: Value, window: Window, column_major: bool) -> Value:
    """Where in the flattened `x` each window first has its peak."""
    order = slice(None, None, -1 if column_major else 1)
    taps = d.product(window.kernel)

    def is_peak(index: Index, source: Index, data: Elements, peak: Elements) -> Expr:
        value = data[*index[:2], *source]
        is_equal = equal(value, peak[index]) | is_nan(value) if x.dtype in FLOATS else equal(value, peak[index])
        return when(window.is_inside(source, x.shape), is_equal, False)

    def position(index: Index, source: Index) -> Expr:
        return lift(flatten((*index[:2], *source[order]), x.shape[:2] + x.shape[2:][order]))

    def unrolled(index: Index, data: Elements, peak: Elements) -> Expr:
        found = lift(-1)
        for number in reversed(range(int(taps))):
            source = source_at(index, d.dim(number))
            found = where(is_peak(index, source, data, peak), position(index, source), found)
        return found

    def source_at(index: Index, number: Dim) -> Index:
        return window.source(index[2:], unflatten(number, window.kernel))

    def candidate(index: Index, data: Elements, peak: Elements) -> Expr:
        return where(is_peak(index[:-1], source_at(index[:-1], index[-1]), data, peak), lift(index[-1]), taps)

    def located(index: Index, firsts: Elements) -> Expr:
        number = as_dim(firsts[*index, 0])
        return when(d.less(number, taps), position(index, source_at(index, number)), -1)

    if int(taps) <= _MAX_UNROLLED_TAPS:
        return t.generate(DType.i64, peaks.shape, unrolled, x, peaks)
    candidates = t.generate(DType.i64, (*peaks.shape, taps), candidate, x, peaks)
    return t.generate(DType.i64, peaks.shape, located, t.reduce("min", candidates, [peaks.rank]))


@operator("AveragePool")
def average_pool(
    x: Value,
    *, auto_pad: str, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    window, after = slide(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    dtype = x.dtype.compute

    def taps_counted(index: Index) -> Expr:
        # The overhang that ceil mode adds never counts.
        count = d.dim(1)
        for axis, start in enumerate(window.source(index, d.shape_of([0] * len(index)))):
            size, gap = x.shape[axis + 2], window.dilations[axis]
            low, high = (-window.before[axis], size + after[axis]) if count_include_pad else (d.dim(0), size)
            first = d.maximum(d.ceildiv(low - start, gap), 0)
            count *= d.minimum(d.ceildiv(high - start, gap), window.kernel[axis]) - first
        return lift(count, dtype)

    sums = t.emit(Pool("add", window), t.cast(x, dtype))
    if not ceil_mode and (count_include_pad or {*window.before, *after} == {0}):
        return t.cast(sums / d.product(window.kernel), x.dtype)
    return t.cast(sums / t.generate(dtype, window.extents, taps_counted), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return t.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return t.reduce("max", x, range(2, x.rank))


def _lp_norm(x: Value, p: int, add: Callable[[Value], Value]) -> Value:
    if p < 1:
        raise refusal(f"its p must be positive, not {p}")
    size = abs(t.cast(x, x.dtype.compute))
    if p <= 2:
        return t.cast(add(size) if p == 1 else sqrt(add(size * size)), x.dtype)
    return t.cast(power(add(power(size, p)), 1 / p), x.dtype)


@operator("LpPool", since=2)
def lp_pool(
    x: Value,
    *, auto_pad: str, kernel_shape: list[int], p: int, ceil_mode: int = 0,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    window, _ = slide(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _lp_norm(x, p, lambda powers: t.emit(Pool("add", window), powers))


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int) -> Value:
    return _lp_norm(x, p, lambda powers: t.reduce("add", powers, range(2, x.rank)))
