"""Pooling over regions of interest, with vectors along the channels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import ceil, clip, equal, floor, maximum, where
from ...ir.builder import check, refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import unflatten
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, lift
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import LANES, routine
from ..registry import operator
from .operands import if_within, require_one_of, require_rank, require_same_type, require_shape

# (the kernel, the image's pixels, the region's [x1, y1, x2, y2], the bin's row and column, the bin's channels)
FillBin = Callable[[KernelBuilder, Buffer, list[Expr], Index, Buffer], None]


def _pool_regions(x: Value, regions: Value, images: Value, bins: Sequence[int], fill: FillBin) -> Value:
    require_rank(x, 4, 4)
    require_same_type(x, regions)
    if len(bins) != 2 or min(bins) < 1:
        raise refusal("its result must have a positive height and width")
    (batch, channels, height, width), count, dtype = x.shape, regions.shape[0], x.dtype.compute
    check(d.less(0, height * width), "its images cannot be empty")
    grid = d.shape_of((count, *bins))

    def checked(index: Index, numbers: Elements) -> Expr:
        return if_within(numbers[index], batch, numbers[index], "a batch index")

    def pool_regions(k: KernelBuilder, pixels: Buffer, corners: Buffer, image: Buffer, result: Buffer) -> None:
        with k.parallel(d.product(grid), channels * 4 + 200) as item:
            region, *place = (k.bind(i) for i in unflatten(item, grid))
            source = k.pointer(pixels, k.bind(image[region]) * height * width * channels)
            box = [k.let(corners[region * 4 + n]) for n in range(4)]
            fill(k, source, box, tuple(place), k.pointer(result, item * channels))

    images = t.generate(DType.i64, [count], checked, require_shape(images, [count], "its batch indices"))
    operands = [t.cast(t.transpose(x, [0, 2, 3, 1]), dtype), t.cast(regions, dtype), images]
    (pooled,) = routine(pool_regions, operands, [TensorType(dtype, (*grid, channels))])
    return t.cast(t.transpose(pooled, [0, 3, 1, 2]), x.dtype)


def _update(k: KernelBuilder, row: Buffer, length: Dim, value: Callable[[Dim], Expr]) -> None:
    for lanes in k.vectors(length, LANES):
        k.store(row, lanes.index, value(lanes.index), lanes.mask)


@dataclass(frozen=True)
class _Samples:
    """Along one axis of a bin. Those outside [first, stop) miss the image."""

    start: Expr
    size: Expr
    count: Expr
    first: Dim
    stop: Dim
    extent: Dim

    def taps(self, k: KernelBuilder, number: Dim) -> list[tuple[Dim, Expr]]:
        point = k.let(self.start + (lift(number, self.size.dtype) + 0.5) * self.size / self.count)
        is_inside, inside = (point >= -1) & (point <= self.extent), clip(point, 0, self.extent - 1)
        low = k.bind(d.clamp(as_dim(inside.cast(DType.i32)), 0, self.extent - 1))
        places, weights = (low, k.bind(d.minimum(low + 1, self.extent - 1))), (1 - (inside - low), inside - low)
        return [(place, k.let(where(is_inside, weight, 0))) for place, weight in zip(places, weights, strict=True)]


def _samples(k: KernelBuilder, start: Expr, size: Expr, sampling_ratio: int, extent: Dim) -> _Samples:
    start, size = k.let(start), k.let(size)
    if sampling_ratio:
        return _Samples(start, size, const(sampling_ratio, size.dtype), d.dim(0), d.dim(sampling_ratio), extent)
    # They are over half a pixel apart, so only a few of those of a vast region need a visit.
    count = k.let(maximum(ceil(size), 0))
    first = k.bind(d.maximum(as_dim(((-1 - start) * count / size - 1).cast(DType.i32)), 0))
    stop = k.bind(d.minimum(as_dim(count.cast(DType.i32)), first + 2 * extent + 8))
    return _Samples(start, size, count, first, stop, extent)


@operator("RoiAlign")
def roi_align(
    x: Value, regions: Value, images: Value,
    *, mode: str, output_height: int, output_width: int, sampling_ratio: int, spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:  # fmt: skip
    require_one_of("mode", mode, ("avg", "max"))
    require_one_of(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    require_rank(regions, 2, 2, "its regions")
    bins, shift = (output_height, output_width), 0.5 * (coordinate_transformation_mode == "half_pixel")

    def fill(k: KernelBuilder, pixels: Buffer, corners: list[Expr], place: Index, totals: Buffer) -> None:
        def along(axis: int) -> _Samples:
            start, end = (corners[n - axis] * spatial_scale - shift for n in (1, 3))
            size = (end - start if shift else maximum(end - start, 1)) / bins[axis]
            return _samples(k, start + size * place[axis], size, max(sampling_ratio, 0), x.shape[2 + axis])

        _, channels, _, width = x.shape
        down, across = along(0), along(1)
        count = k.let(maximum(down.count * across.count, 1))
        visits_all = equal(count, (down.stop - down.first) * (across.stop - across.first))
        initial = k.let(where(visits_all, const(-math.inf if mode == "max" else 0, count.dtype), 0))
        _update(k, totals, channels, lambda _: initial)
        with k.loop(down.first, down.stop) as i, k.loop(across.first, across.stop) as j:
            pairs = itertools.product(down.taps(k, i), across.taps(k, j))
            taps = [
                (k.pointer(pixels, (row * width + column) * channels), k.let(a * b)) for (row, a), (column, b) in pairs
            ]

            # The maximum is of the weighted corners, not of their sum, as in ONNX Runtime and ONNX's tests.
            def combined(channel: Dim) -> Expr:
                terms = (pixel[channel] * weight for pixel, weight in taps)
                return functools.reduce(maximum if mode == "max" else Expr.__add__, [*terms, totals[channel]])

            _update(k, totals, channels, combined)
        if mode == "avg":
            _update(k, totals, channels, lambda channel: totals[channel] / count)

    return _pool_regions(x, require_shape(regions, (regions.shape[0], 4), "its regions"), images, bins, fill)


@operator("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: list[int], spatial_scale: float) -> Value:
    require_rank(regions, 2, 2, "its regions")
    regions = require_shape(regions, (regions.shape[0], 5), "its regions")

    def fill(k: KernelBuilder, pixels: Buffer, corners: list[Expr], place: Index, peaks: Buffer) -> None:
        def along(axis: int) -> list[Dim]:
            scaled = (corners[n - axis] * spatial_scale for n in (1, 3))
            start, end = (where(edge < 0, ceil(edge - 0.5), floor(edge + 0.5)) for edge in scaled)
            size = maximum(end - start + 1, 1) / pooled_shape[axis]
            edges = floor(size * place[axis]), ceil(size * (place[axis] + 1))
            return [k.bind(d.clamp(as_dim((start + edge).cast(DType.i32)), 0, x.shape[2 + axis])) for edge in edges]

        _, channels, _, width = x.shape
        (top, bottom), (left, right) = along(0), along(1)
        is_filled = lift(d.less(top, bottom) * d.less(left, right), DType.bool)
        _update(k, peaks, channels, lambda _: where(is_filled, const(-math.inf, peaks.dtype), 0))
        with k.loop(top, bottom) as row, k.loop(left, right) as column:
            pixel = k.pointer(pixels, (row * width + column) * channels)
            _update(k, peaks, channels, lambda channel: maximum(peaks[channel], pixel[channel]))

    images = t.cast(t.squeeze(t.narrow(regions, 1, 0, 1), [1]), DType.i64)
    return _pool_regions(x, t.narrow(regions, 1, 1, 4), images, pooled_shape, fill)
