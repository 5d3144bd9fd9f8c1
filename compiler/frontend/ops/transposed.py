"""Operators that spread each element over a window: the transposes of convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Dim, Index, Shape
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import flatten, replaced
from ...ir.primitives import Conv, Elements, Window
from ...ir.scalars import Expr, when
from ..registry import operator
from .axes import regroup
from .convolutions import check_filters
from .normalization import per_channel
from .operands import extents_of, if_within, require_rank, require_shape
from .scatters import scatter_flat
from .windows import Integers, geometry, slide


def _overlap_add(leading: Shape, image: Shape, window: Window, term: Callable[..., Expr], *operands: Value) -> Value:
    """At each point of the image, the sum of `term(leading index, position, tap, *operands)` over the windows on it."""
    # Without dilation, only one tap in every stride can reach a given point.
    steps = [stride if gap == 1 else 1 for stride, gap in zip(window.strides, window.dilations, strict=True)]
    candidates = tuple(map(d.ceildiv, window.kernel, steps))
    rank = len(leading) + len(image)

    def element(index: Index, *sources: Elements) -> Expr:
        positions, taps, reaches = [], [], d.dim(1)
        for axis, step in enumerate(steps):
            point, stride = index[len(leading) + axis] + window.before[axis], window.strides[axis]
            taps.append(point % step + index[rank + axis] * step)
            corner = point - taps[-1] * window.dilations[axis]
            positions.append(corner // stride)
            reaches *= d.equal(corner % stride, 0) * d.less(taps[-1], window.kernel[axis])
            reaches *= d.within(positions[-1], window.extents[axis])
        return when(reaches, term(index[: len(leading)], tuple(positions), tuple(taps), *sources), 0)

    terms, inner = t.generate(operands[0].dtype, leading + image + candidates, element, *operands), len(image)
    return regroup(t.reduce("add", terms, range(rank, rank + inner)), leading + image)


@operator("Col2Im")
def columns_to_image(
    x: Value, image_shape: Value, block_shape: Value,
    *, pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    require_rank(x, 3, 3)
    image, block = extents_of(image_shape), extents_of(block_shape)
    window, _ = slide((*x.shape[:2], *image), block, "NOTSET", pads, strides, dilations)
    taps, channels = d.product(block), x.shape[1] // d.product(block)
    t.agree(x.shape[2], d.product(window.extents), "the columns of its input and the number of blocks in the image")
    check(
        d.equal(channels * taps, x.shape[1]), "its {} rows are no multiple of a block's {} elements", x.shape[1], taps
    )

    def term(index: Index, position: Index, tap: Index, columns: Elements) -> Expr:
        return columns[index[0], index[1] * taps + flatten(tap, block), flatten(position, window.extents)]

    return _overlap_add((x.shape[0], channels), image, window, term, x)


@operator("ConvTranspose")
def conv_transpose(
    x: Value, w: Value, bias: Value | None = None,
    *, auto_pad: str, group: int, kernel_shape: Integers = None, output_padding: Integers = None,
    output_shape: Integers = None, pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    w = check_filters(x, w, group, kernel_shape)
    channels = t.agree(x.shape[1], w.shape[0], "the channels of the input and of the weights")
    check(d.equal(channels % group, 0), f"its {{}} channels do not divide into {group} groups", channels)
    x, w = t.refine(x, replaced(x.shape, 1, channels)), t.refine(w, replaced(w.shape, 0, channels))
    window, image = _spread(x.shape, w.shape[2:], auto_pad, pads, strides, dilations, output_padding, output_shape)
    filters = regroup(w, (group, channels // group, *w.shape[1:]))
    if bias is not None:
        bias = require_shape(bias, (w.shape[1] * group,), "its bias")
    axes = zip(window.kernel, window.strides, window.dilations, strict=True)
    has_whole_phases = all(stride == 1 or (gap == 1 and taps % stride == 0) for taps, stride, gap in axes)
    is_depthwise = group > 1 and filters.shape[1] == 1
    if has_whole_phases and (not is_depthwise or set(window.strides) == {1}):
        return _by_phases(x, filters, bias, window, image)
    result = regroup(_by_taps(x, filters, window, image), (x.shape[0], w.shape[1] * group, *image))
    return result if bias is None else result + per_channel(bias, result)


def _spread(
    shape: Shape, kernel: Shape, auto_pad: str, pads: Integers, strides: Integers, dilations: Integers,
    output_padding: Integers = None, output_shape: Integers = None,
) -> tuple[Window, Shape]:  # fmt: skip
    """The extents of the result, and the window over it that has the input's positions."""
    rank = len(shape) - 2
    steps, gaps, pads = geometry(shape, kernel, auto_pad, pads, strides, dilations)
    extra = output_padding or [0] * rank
    if len(extra) != rank or min(extra) < 0 or len(output_shape or extra) not in (rank, rank + 2):
        raise refusal(f"its output_padding and output_shape must be for {rank} spatial axes, and not negative")

    def along(axis: int) -> tuple[Dim, Dim]:
        size = shape[axis + 2]
        whole = (size - 1) * steps[axis] + (kernel[axis] - 1) * gaps[axis] + 1 + extra[axis]
        if output_shape or auto_pad.startswith("SAME"):
            extent = d.dim(output_shape[axis - rank]) if output_shape else size * steps[axis]
            excess = d.maximum(whole - extent, 0)
            before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        else:
            before, extent = d.dim(pads[axis]), whole - pads[axis] - pads[rank + axis]
        check(d.at_most(0, extent), "its result would have an extent of {}", extent)
        return before, d.maximum(extent, 0)

    before, image = zip(*map(along, range(rank)), strict=True)
    return Window(kernel, steps, gaps, before, shape[2:]), image


def _by_phases(x: Value, filters: Value, bias: Value | None, window: Window, image: Shape) -> Value:
    """One convolution with a set of features for each phase of the stride, and a view that interleaves them."""
    (groups, channels, features), rank, strides = filters.shape[:3], len(image), window.strides
    taps = tuple(extent // stride for extent, stride in zip(window.kernel, strides, strict=True))
    taps_and_phases = itertools.chain(*zip(taps, d.shape_of(strides), strict=True))
    filters = regroup(filters, (groups, channels, features, *taps_and_phases))
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    filters = t.transpose(t.flip(filters, tap_axes), [0, *phase_axes, 2, 1, *tap_axes])
    stacked = (groups, *d.shape_of(strides), features)

    reach = [(extent - 1) * gap for extent, gap in zip(taps, window.dilations, strict=True)]
    skipped = [d.minimum(window.before[axis] // strides[axis], reach[axis]) for axis in range(rank)]
    starts = [window.before[axis] - skipped[axis] * strides[axis] for axis in range(rank)]
    extents = tuple(d.ceildiv(starts[axis] + image[axis], strides[axis]) for axis in range(rank))
    sliding = Window(taps, (1,) * rank, window.dilations, tuple(map(Dim.__sub__, reach, skipped)), extents)
    result = t.emit(Conv(sliding, int(groups)), x, regroup(filters, (d.product(stacked), channels, *taps)))
    if bias is not None:
        repeated = t.broadcast_to(regroup(bias, (groups, *[1] * rank, features)), stacked)
        result = result + regroup(repeated, (result.shape[1], *[1] * rank))

    interleaved = itertools.chain(*((rank + 3 + axis, 2 + axis) for axis in range(rank)))
    result = t.transpose(regroup(result, (x.shape[0], *stacked, *extents)), [0, 1, rank + 2, *interleaved])
    result = regroup(result, (x.shape[0], groups * features, *map(Dim.__mul__, extents, strides)))
    return t.strided(result, [0, 0, *starts], [1] * result.rank, result.shape[:2] + image)


def _by_taps(x: Value, filters: Value, window: Window, image: Shape) -> Value:
    """A product for every tap, and then the sums of those that overlap. Gives [batch, groups, features, *image]."""
    (groups, channels, features), rank = filters.shape[:3], len(image)
    leading, stacked = (x.shape[0], groups, features), (groups, *window.kernel, features)
    filters = t.transpose(filters, [0, *range(3, 3 + rank), 2, 1])
    if channels == 1:

        def product(index: Index, position: Index, tap: Index, data: Elements, weights: Elements) -> Expr:
            return data[*index[:2], *position] * weights[index[1], *tap, index[2], 0]

        return _overlap_add(leading, image, window, product, x, filters)

    def looked_up(index: Index, position: Index, tap: Index, products: Elements) -> Expr:
        return products[index[0], flatten((index[1], *tap, index[2]), stacked), *position]

    ones = (1,) * rank
    filters = regroup(filters, (d.product(stacked), channels, *ones))
    pointwise = Window(d.shape_of(ones), ones, ones, d.shape_of([0] * rank), x.shape[2:])
    return _overlap_add(leading, image, window, looked_up, t.emit(Conv(pointwise, int(groups)), x, filters))


@operator("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None,
    *, kernel_shape: list[int], pads: Integers = None, strides: Integers = None,
) -> Value:  # fmt: skip
    shape = x.shape[:2] + _spread(x.shape, d.shape_of(kernel_shape), "NOTSET", pads, strides, None)[1]
    if output_shape is not None and len(shape := extents_of(output_shape)) != x.rank:
        raise refusal(f"its output_shape must have {x.rank} extents, not {len(shape)}")
    size = d.product(shape)

    def offset(index: Index, chosen: Elements) -> Expr:
        return if_within(chosen[index], size, chosen[index], "an index")

    offsets = t.generate(DType.i64, x.shape, offset, require_shape(indices, x.shape, "its indices"))
    return scatter_flat(t.full(shape, 0, x.dtype), offsets, x)
