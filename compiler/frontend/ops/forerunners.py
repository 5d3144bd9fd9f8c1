"""ONNX Runtime's forerunners of ONNX's operators, and the experimental ones that ONNX dropped and it still runs."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import tanh
from ...ir.builder import check, refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.scalars import Expr
from ..registry import operator
from .activations import softplus
from .blocks import triangle
from .constants import range_
from .contrib import MICROSOFT, require_integers, require_numbers, require_reals
from .gathers import gather_nd
from .normalization import per_channel
from .operands import axis_in, extents_of, require_rank, require_same_type
from .padding import pad, pad_axes
from .sampling import grid_sample
from .shapes import slice_, unsqueeze
from .sorting import unique
from .transposed import conv_transpose
from .windows import Integers

# Experimental


@operator("Affine")
def affine(x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    require_reals(x)
    return x * alpha + beta


@operator("Scale")
def scaled(x: Value, *, scale: float = 1) -> Value:
    require_reals(x)
    return x * scale


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return tanh(scaled(x, scale=beta)) * alpha


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(scaled(x, scale=beta)) * alpha


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1, bias: Sequence[float] = ()) -> Value:
    require_rank(x, 4, 4)
    result = scaled(t.cast(x, x.dtype.compute), scale=scale)
    return t.cast(result + per_channel(t.constant(bias, result.dtype), x) if bias else result, x.dtype)


@operator("Crop")
def crop(x: Value, *, border: list[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is a height and a width, which take the place of the far borders."""
    require_rank(x, 4, 4)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise refusal("it needs four borders and no or two extents, none of them negative")
    left, top, right, bottom = border
    for axis, near, far in ((2, top, bottom), (3, left, right)):
        extent = d.dim(scale[axis - 2]) if scale else x.shape[axis] - near - far
        fits = d.at_most(0, extent) * d.at_most(near + extent, x.shape[axis])
        check(fits, f"it crops beyond the {{}} elements of axis {axis}", x.shape[axis])
        x = t.narrow(x, axis, near, d.maximum(extent, 0))
    return x


@operator("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    require_integers(starts, ends, axes)
    return slice_(x, starts, ends, axes)


# ONNX Runtime's


@operator("GridSample", domain=MICROSOFT)
def early_grid_sample(
    x: Value, grid: Value, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    require_reals(x, grid)
    return grid_sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@operator("Trilu", domain=MICROSOFT)
def early_triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require_integers(k)
    return triangle(x, k, upper=upper)


@operator("Pad", domain=MICROSOFT)
def early_pad(x: Value, pads: Value, value: Value | None = None, *, mode: str = "constant") -> Value:
    require_integers(pads)
    require_same_type(x, value)
    return pad_axes(x, t.reshape(pads, [2 * x.rank]), value, mode=mode)


@operator("Range", domain=MICROSOFT)
def early_range(start: Value, limit: Value, delta: Value | None = None) -> Value:
    require_numbers(start)
    require_same_type(start, limit, delta)
    return range_(start, limit, t.scalar(1, start.dtype) if delta is None else delta)


@operator("GatherND", domain=MICROSOFT)
def early_gather_nd(x: Value, indices: Value) -> Value:
    require_integers(indices)
    return gather_nd(x, indices)


@operator("ExpandDims", domain=MICROSOFT)
def expand_dims(x: Value, axis: Value) -> Value:
    require_integers(axis)
    return unsqueeze(x, t.reshape(t.cast(axis, DType.i64), [1]))


@operator("Unique", domain=MICROSOFT)
def unique_in_order(x: Value) -> list[Value]:
    require_rank(x, 1, 1)
    values, _, positions, counts = unique(x, sorted=0)
    return [values, positions, counts]


@operator("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_fed_pads(
    x: Value, w: Value, pads: Value | None = None, bias: Value | None = None,
    *, auto_pad: str = "NOTSET", group: int = 1, kernel_shape: Integers = None, output_padding: Integers = None,
    strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    require_reals(x)
    require_integers(pads)
    result = conv_transpose(
        x, w, bias, auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, output_padding=output_padding,
        strides=strides, dilations=dilations,
    )  # fmt: skip
    if pads is None or auto_pad != "NOTSET":
        return result
    rank = x.rank - 2
    cuts = [-amount for amount in extents_of(t.reshape(pads, [2 * rank]))]
    return pad(result, [0, 0, *cuts[:rank]], [0, 0, *cuts[rank:]])


@operator("UnfoldTensor", domain=MICROSOFT)
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    """Windows along one axis, whose elements become the last."""
    axis = axis_in(dim, x.rank)
    if min(size, step) < 1:
        raise refusal("its size and its step must be positive")
    check(d.at_most(size, x.shape[axis]), f"a window of {size} does not fit {{}} elements", x.shape[axis])

    def element(index: Index, source: Elements) -> Expr:
        return source[replaced(index[:-1], axis, index[axis] * step + index[-1])]

    count = d.maximum(x.shape[axis] - size, 0) // step + 1
    return t.generate(x.dtype, (*replaced(x.shape, axis, count), size), element, x)
