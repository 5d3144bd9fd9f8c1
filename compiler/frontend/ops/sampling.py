"""Operators that read an image at coordinates that are data."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip, floor, fma, round_even, where
from ...ir.builder import check, refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced, unflatten
from ...ir.primitives import Elements
from ...ir.scalars import Expr, lift, when
from ..registry import operator
from .axes import regroup
from .contrib import MICROSOFT, require_integers, require_reals
from .convolutions import check_filters
from .interpolation import (
    RADIUS,
    Taps,
    arithmetic_type,
    as_position,
    interpolate,
    neighbour,
    require_addressable,
    weight_at,
)
from .normalization import per_channel
from .operands import extents_of, if_within, require_one_of, require_rank, require_same_type, require_shape
from .padding import reflected
from .windows import Integers, slide

_FAR = 2.0**30


def _taps_at(
    coordinates: Value,
    x: Value,
    axis: int,
    row: Callable[[Index], Index],
    mode: str,
    padding: str,
    align_corners: int = 0,
) -> Taps:
    extent, count = x.shape[axis], 1 if mode == "nearest" else 2 * RADIUS[mode]
    require_addressable(extent)
    coordinates = clip(coordinates, -_FAR, _FAR)

    def position(index: Index, points: Elements) -> Expr:
        point = points[index[1:]]
        place = as_position(round_even(point)) if mode == "nearest" else neighbour(point, index[0], count)[0]
        if padding == "zeros":
            return where(lift(d.within(place, extent), DType.bool), lift(place), -1)
        if padding == "reflection":
            folded = place % (2 * extent)
            place = reflected(place, extent) if align_corners else d.minimum(folded, 2 * extent - 1 - folded)
        return lift(d.clamp(place, 0, extent - 1))

    def weight(index: Index, points: Elements) -> Expr:
        return weight_at(neighbour(points[index[1:]], index[0], count)[1], mode)

    if padding != "zeros":
        check(d.less(0, extent), f"axis {axis} of its input is empty, so there is nothing to pad it with")
    shape = (d.dim(count), *coordinates.shape)
    weights = None if mode == "nearest" else t.generate(x.dtype, shape, weight, coordinates)
    return Taps(axis, row, t.generate(DType.i32, shape, position, coordinates), weights, may_miss=padding == "zeros")


@operator("GridSample")
def grid_sample(x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    require_one_of("mode", mode, ("nearest", "linear", "bilinear", "cubic", "bicubic"))
    require_one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_rank(x, 3, 5 if "cubic" in mode else 8)
    require_rank(grid, x.rank, x.rank, "its grid")
    grid = require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "its grid")
    wide = x if mode == "nearest" else t.cast(x, arithmetic_type(x.dtype))
    axes = []
    for axis, extent in enumerate(x.shape[2:], 2):
        # The grid lists the last axis first.
        unit = t.cast(t.squeeze(t.narrow(grid, x.rank - 1, x.rank - 1 - axis, 1), [x.rank - 1]), grid.dtype.compute)
        coordinates = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        options = mode.removeprefix("bi"), padding_mode, align_corners
        axes.append(_taps_at(coordinates, wide, axis, lambda index: replaced(index, 1), *options))
    return t.cast(interpolate(wide, x.shape[:2] + grid.shape[1:-1], axes), x.dtype)


@operator("CropAndResize", domain=MICROSOFT)
def crop_and_resize(
    x: Value, boxes: Value, images: Value, size: Value, *, mode: str = "bilinear", extrapolation_value: float = 0
) -> Value:
    """Boxes are [top, left, bottom, right], from 0 to 1, and their corners are samples."""
    require_one_of("mode", mode.lower(), ("bilinear", "nearest"))
    require_reals(x)
    require_same_type(x, boxes)
    require_integers(images, size)
    require_rank(x, 4, 4)
    require_rank(images, 1, 1, "its batch_indices")
    (count,), wide = images.shape, t.cast(x, x.dtype.compute)
    boxes = t.cast(require_shape(boxes, (count, 4), "its rois"), wide.dtype)
    bins = extents_of(require_shape(size, [2], "its crop_size"))

    def coordinate(side: int, index: Index, corners: Elements) -> Expr:
        last, steps = x.shape[2 + side] - 1, bins[side] - 1
        near, far = (corners[index[0], corner] for corner in (side, side + 2))
        between = near * last + (far - near) * last / steps * index[1]
        end = when(d.equal(steps, 0), (near + far) * 0.5 * last, far * last)
        return when(d.equal(index[1], steps), end, between)

    def image(index: Index, numbers: Elements) -> Expr:
        return if_within(numbers[index[1:]], x.shape[0], numbers[index[1:]], "a batch index")

    axes = [Taps(0, lambda index: index[:1], t.generate(DType.i32, (1, count), image, images))]
    is_inside = t.scalar(True, DType.bool)
    for side, row in enumerate((lambda i: (i[0], i[2]), lambda i: (i[0], i[3]))):
        points = t.generate(wide.dtype, (count, bins[side]), functools.partial(coordinate, side), boxes)
        is_inside &= t.unsqueeze((points >= 0) & (points <= x.shape[2 + side] - 1), [1, 3 - side])
        if mode.lower() == "nearest":
            axes.append(_taps_at(floor(points + 0.5), wide, 2 + side, row, "nearest", "border"))
        else:
            axes.append(_taps_at(points, wide, 2 + side, row, "linear", "border"))
    return t.cast(where(is_inside, interpolate(wide, (count, x.shape[1], *bins), axes), extrapolation_value), x.dtype)


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int) -> Value:
    if len(extents := extents_of(size)) not in (4, 5):
        raise refusal(f"its size must have 4 or 5 extents, not {len(extents)}")
    batch, image, rank = extents[0], extents[2:], len(extents) - 2

    def element(index: Index, matrix: Elements) -> Expr:
        total = matrix[index[0], index[-1], rank]
        for axis, extent in enumerate(image):
            steps = d.maximum(extent - 1, 1) if align_corners else extent
            unit = lift(2 * index[1 + axis] - (extent - 1), total.dtype) / steps
            total = fma(matrix[index[0], index[-1], rank - 1 - axis], unit, total)
        return total

    theta = require_shape(theta, (batch, rank, rank + 1), "theta")
    return t.generate(theta.dtype, (batch, *image, rank), element, theta)


@operator("DeformConv")
def deformable_conv(
    x: Value, w: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None,
    *, group: int, offset_group: int, kernel_shape: Integers = None,
    pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    """Samples every tap into a matrix with the channels last, and multiplies that by the weights."""
    require_same_type(x, w, offsets, bias, mask)
    w = check_filters(x, w, group, kernel_shape)
    window, _ = slide(x, w.shape[2:], "NOTSET", pads, strides, dilations)
    batch, rank, image, taps = x.shape[0], x.rank - 2, window.extents, d.product(window.kernel)
    channels = w.shape[1] * group
    t.agree(x.shape[1], channels, "the channels of the input and of the weights")
    divides = d.less(0, offset_group) * d.equal(channels % offset_group, 0) * d.equal(w.shape[0] % group, 0)
    check(divides, "offset_group must divide its {} channels, and group its {} features", channels, w.shape[0])
    points = batch, *image, taps, d.dim(offset_group)
    share, wide = channels // offset_group, t.cast(x, x.dtype.compute)

    def at_points(values: Value, each: int, what: str) -> Value:
        values = require_shape(values, (batch, offset_group * taps * each, *image), what)
        values = regroup(t.cast(values, wide.dtype), (batch, offset_group, taps, each, *image))
        return t.transpose(values, [0, *range(4, 4 + rank), 2, 1, 3])

    def coordinate(axis: int, index: Index, shift: Elements) -> Expr:
        return shift[*index, axis] + window.source(index[1:-2], unflatten(index[-2], window.kernel))[axis]

    shifts, axes = at_points(offsets, rank, "its offsets"), []
    for axis in range(rank):
        coordinates = t.generate(wide.dtype, points, functools.partial(coordinate, axis), shifts)
        axes.append(_taps_at(coordinates, wide, axis + 2, lambda index: index[:-1], "linear", "zeros"))
    samples = interpolate(wide, (*points, share), axes, lambda i: (i[0], i[-2] * share + i[-1], *i[1:-3]))
    samples = samples if mask is None else samples * at_points(mask, 1, "its mask")

    rows, depth, features = batch * d.product(image), taps * w.shape[1], w.shape[0] // group
    left = regroup(t.transpose(regroup(samples, (rows, taps, group, w.shape[1])), [2, 0, 1, 3]), (group, rows, depth))
    right = t.transpose(regroup(t.cast(w, wide.dtype), (group, features, w.shape[1], taps)), [0, 3, 2, 1])
    product = regroup(t.matmul(left, regroup(right, (group, depth, features))), (group, batch, *image, features))
    result = regroup(t.transpose(product, [1, 0, rank + 2, *range(2, rank + 2)]), (batch, w.shape[0], *image))
    return t.cast(result if bias is None else result + t.cast(per_channel(bias, result), wide.dtype), x.dtype)
