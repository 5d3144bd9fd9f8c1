"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, is_nan, power, sqrt, where
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike, Index, Shape
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.indexing import flatten, replaced, unflatten
from ...ir.primitives import Conv, Elements, Pool, Window
from ...ir.scalars import Expr, as_dim, lift, when
from ..registry import operator
from .activations import swish
from .normalization import per_channel
from .operands import require_one_of, require_rank, require_same_type, require_shape

Integers = Sequence[int] | None

_MAX_UNROLLED_TAPS = 32


def geometry(
    shape: Shape, kernel: Shape, auto_pad: str, pads: Integers, strides: Integers, dilations: Integers
) -> tuple[tuple[int, ...], tuple[int, ...], Sequence[int]]:
    """The strides, the dilations and the explicit pads of a window over `shape`, checked and with their defaults."""
    if (rank := len(shape) - 2) < 1:
        raise refusal(f"its input must have a rank of 3 or more, not {len(shape)}")
    require_one_of("auto_pad", auto_pad, ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
    steps, gaps = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if {len(kernel), len(steps), len(gaps), len(pads) / 2} != {rank}:
        raise refusal(f"its kernel, strides, dilations and pads must be for {rank} spatial axes")
    if min(steps + gaps) < 1 or min(pads) < 0:
        raise refusal("its strides and dilations must be positive, and its pads not negative")
    for taps in kernel:
        check(d.less(0, taps), "its kernel cannot have an extent of {}", taps)
    return steps, gaps, pads


def slide(
    x: Value | Shape, kernel: Sequence[DimLike],
    auto_pad: str, pads: Integers, strides: Integers, dilations: Integers, ceil_mode: int = 0,
) -> tuple[Window, Shape]:  # fmt: skip
    """The window over `x`, and the padding after each spatial axis."""
    shape, taps = x.shape if isinstance(x, Value) else x, d.shape_of(kernel)
    steps, gaps, pads = geometry(shape, taps, auto_pad, pads, strides, dilations)
    rank = len(taps)

    def along(axis: int) -> tuple[Dim, Dim, Dim]:
        size, step, span = shape[axis + 2], steps[axis], (taps[axis] - 1) * gaps[axis] + 1
        if auto_pad.startswith("SAME"):
            extent = d.ceildiv(size, step)
            padding = d.maximum((extent - 1) * step + span - size, 0)
            before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
            return before, padding - before, extent
        before, after = d.dim(pads[axis]), d.dim(pads[rank + axis])
        room = size + before + after - span
        check(d.at_most(0, room + step), "its window of {} is larger than its padded input of {}", span, room + span)
        # In ceil mode, a last window that would start in the padding is dropped.
        extent = d.minimum(d.ceildiv(room, step) + 1, d.ceildiv(size + before, step)) if ceil_mode else room // step + 1
        return before, after, extent

    before, after, extents = zip(*map(along, range(rank)), strict=True)
    return Window(taps, steps, gaps, before, extents), after


def check_filters(x: Value, w: Value, group: int, kernel_shape: Integers) -> Value:
    """Returns the weights, with the extents that `kernel_shape` states."""
    require_rank(x, 3)
    require_rank(w, x.rank, x.rank, "its weights")
    if group < 1 or w.dtype is not x.dtype:
        raise refusal("its group must be positive, and its weights must have the type of its input")
    return require_shape(w, (*w.shape[:2], *kernel_shape), "for its kernel_shape, its weights") if kernel_shape else w


@operator("Conv")
def conv(
    x: Value, w: Value, bias: Value | None = None,
    *, auto_pad: str, group: int, kernel_shape: Integers = None,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    w = check_filters(x, w, group, kernel_shape)
    window, _ = slide(x, w.shape[2:], auto_pad, pads, strides, dilations)
    channels = w.shape[1] * group
    t.agree(x.shape[1], channels, "the channels of the input and of the weights")
    check(d.equal(w.shape[0] % group, 0), f"its {{}} features do not divide into {group} groups", w.shape[0])
    result = t.emit(Conv(window, group), t.refine(x, replaced(x.shape, 1, channels)), w)
    return result if bias is None else result + per_channel(bias, result)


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

    taps = d.product(window.kernel)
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
            count *= d.minimum(d.ceildiv(high - start, gap), window.kernel[axis]) - d.maximum(
                d.ceildiv(low - start, gap), 0
            )
        return lift(count, dtype)

    sums = t.emit(Pool("add", window), t.cast(x, dtype))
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


@operator("CausalConvWithState")
def causal_conv(
    x: Value, w: Value, bias: Value | None = None, state: Value | None = None, *, activation: str, dilation: int = 1
) -> list[Value]:
    require_one_of("activation", activation, ("none", "silu", "swish"))
    require_same_type(x, w, bias, state)
    require_rank(x, 3, 3)
    require_rank(w, 3, 3, "its weights")
    batch, channels, length = x.shape
    w = require_shape(w, (channels, 1, w.shape[2]), "its weights")
    check(d.less(0, w.shape[2]) * d.less(0, dilation), "its kernel and its dilation must be positive")
    past, dtype = (batch, channels, d.maximum(w.shape[2] - 1, 0) * dilation), x.dtype.compute
    whole = t.concat([t.full(past, 0, x.dtype) if state is None else require_shape(state, past, "its state"), x], 2)
    if channels.value:
        window = Window(w.shape[2:], (1,), (dilation,), (d.ZERO,), (length,))
        result = t.emit(Conv(window, channels.value), t.cast(whole, dtype), t.cast(w, dtype))
    else:  # The primitive needs a constant number of groups.

        def term(index: Index, data: Elements, weights: Elements) -> Expr:
            return data[*index[:2], index[2] + index[3] * dilation] * weights[index[1], 0, index[3]]

        result = t.squeeze(t.reduce("add", t.generate(dtype, (*x.shape, w.shape[2]), term, whole, w), [3]), [3])
    result = result if bias is None else result + per_channel(t.cast(bias, dtype), result)
    result = result if activation == "none" else swish(result, alpha=1)
    return [t.cast(result, x.dtype), t.narrow(whole, 2, length, past[2])]
