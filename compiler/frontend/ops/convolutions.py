"""Convolution."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Conv, Elements, Window
from ...ir.scalars import Expr
from ..registry import operator
from .activations import swish
from .contrib import MICROSOFT, refuse_unless_absent, require_reals
from .normalization import per_channel
from .operands import require_one_of, require_rank, require_same_type, require_shape
from .windows import Integers, slide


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
    result = convolution_of(x, w, auto_pad, group, kernel_shape, pads, strides, dilations)
    return result if bias is None else result + per_channel(bias, result)


def convolution_of(
    x: Value, w: Value, auto_pad: str, group: int, kernel_shape: Integers, pads: Integers, strides: Integers,
    dilations: Integers, accumulator: DType | None = None,
) -> Value:  # fmt: skip
    w = check_filters(x, w, group, kernel_shape)
    window, _ = slide(x, w.shape[2:], auto_pad, pads, strides, dilations)
    channels = w.shape[1] * group
    t.agree(x.shape[1], channels, "the channels of the input and of the weights")
    check(d.equal(w.shape[0] % group, 0), f"its {{}} features do not divide into {group} groups", w.shape[0])
    return t.emit(Conv(window, group, accumulator=accumulator), t.refine(x, replaced(x.shape, 1, channels)), w)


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


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv_in_any_layout(
    x: Value, w: Value, bias: Value | None = None, state: Value | None = None,
    *, activation: str = "none", dilation: int = 1, ndim: int = 1, channels_last: int = 0, state_window: int = 0,
) -> list[Value]:  # fmt: skip
    require_one_of("ndim", ndim, [1])
    refuse_unless_absent(state_window=state_window)
    require_reals(x)
    if not channels_last:
        return causal_conv(x, w, bias, state, activation=activation, dilation=dilation)

    def channels_first(y: Value) -> Value:
        require_rank(y, 3)
        return t.swap_last_axes(t.reshape(y, (*y.shape[:2], d.product(y.shape[2:]))))

    state = None if state is None else channels_first(state)
    results = causal_conv(channels_first(x), w, bias, state, activation=activation, dilation=dilation)
    return [t.reshape(t.swap_last_axes(y), (y.shape[0], y.shape[2], *x.shape[2:])) for y in results]
