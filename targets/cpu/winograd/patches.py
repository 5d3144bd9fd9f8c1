"""The image is cut into patches. One item transforms a block of them, multiplies by the transformed filters at each
position of the patch, and transforms back, all in its own cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import maximum, where
from ....compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import point, unflatten
from ....compiler.ir.primitives import Window
from ....compiler.ir.scalars import Expr, const, lift
from ....compiler.kernel.builder import KernelBuilder, Lanes
from ....compiler.kernel.ir import THREADS, Buffer
from ....compiler.lowering.group import Group
from ....compiler.lowering.storage import Strided
from ....compiler.lowering.totals import across
from ..gemm.cached_rows import FloatRows
from ..gemm.microkernel import Lookahead
from ..gemm.row_tiles import RowTiles, even_parts
from ..gemm.scaling import magnitude
from .outliers import Outliers
from .toom_cook import ToomCook

# Where even a small block overflows the cache, a large one at least fetches the filters less often.
_SMALL_BLOCK_TILES, _LARGE_BLOCK_TILES = 2, 5
# Keeps the planes of the positions out of each other's cache sets.
_SKEW = 16
_PLANES_AT_ONCE = 4


@dataclass(frozen=True)
class _Planes:
    """One patch's place in a block: at each position of the patch, a run of channels."""

    k: KernelBuilder
    buffer: Buffer
    pitch: Dim
    side: int

    def column(self, number: Dim) -> list[Buffer]:
        return [self.k.pointer(self.buffer, (row * self.side + number) * self.pitch) for row in range(self.side)]

    def row(self, number: Dim) -> list[Buffer]:
        return [self.k.pointer(self.buffer, (number * self.side + column) * self.pitch) for column in range(self.side)]


@dataclass(frozen=True)
class _Patch:
    """`corner` is that of its outputs. `zeros` stands for a pixel of the padding."""

    k: KernelBuilder
    source: Strided
    window: Window
    zeros: Buffer
    image: Dim
    corner: Index
    outputs: Shape

    def pixel(self, row: Dim, column: Dim) -> Buffer:
        at = self.window.source(self.corner, (row, column))
        address = self.source.buffer.address(self.source.offset((self.image, ZERO, *at)))
        is_inside = lift(Window.is_inside(at, self.source.type.shape), DType.bool)
        return self.k.buffer_at(where(is_inside, address, self.zeros.address()), self.zeros.dtype)


def convolve(
    group: Group, window: Window, source: Strided, filters: Buffer, scheme: ToomCook, rows: FloatRows,
    outliers: Outliers | None = None,
) -> None:  # fmt: skip
    k, schedule, narrow = group.k, rows.schedule, source.buffer.dtype.compute
    features, channels, side, width = group.extents[1], rows.run, scheme.inputs, schedule.nr
    is_scattered = group.offset.slope(point(group.fused.domain)[1].symbol) != 1
    terms, k_axes = 4 // narrow.bytes, rows.k_axes()
    grid = [source.type.shape[0], *(d.ceildiv(extent, scheme.outputs) for extent in window.extents)]
    tiles, panels = RowTiles(k, schedule, (d.product(grid),)), d.ceildiv(features, width)
    fitting = schedule.cache_bytes // (side * side * int(rows.pitch + features) * schedule.mr * 4)
    most_tiles = _SMALL_BLOCK_TILES if fitting >= _SMALL_BLOCK_TILES else _LARGE_BLOCK_TILES
    blocks, block = even_parts(k, tiles.count, most_tiles)
    # With too few blocks to share out, threads take different features and each transforms the same data.
    parts, part = even_parts(k, panels, d.ceildiv(panels, d.choose(d.less(blocks, 4 * THREADS), THREADS, 1)))

    with k.parallel(parts * blocks, block * part * side * side * schedule.cycles(k_axes.size)) as item:
        which_part, which_block = k.locate(item, [parts, blocks])
        first_tile, end_tile = k.bind(which_block * block), k.bind(d.minimum((which_block + 1) * block, tiles.count))
        first_panel, own_panels = k.bind(which_part * part), k.bind(d.minimum(part, panels - which_part * part))
        top, bottom = tiles.first_row(first_tile), tiles.first_row(end_tile)
        data_pitch, sums_pitch = (most_tiles * schedule.mr * n + _SKEW for n in (rows.pitch, panels * width))
        data = k.private("planes", filters.dtype, side * side * data_pitch)
        sums = k.private("planes", DType.f32 if narrow is DType.f32 else DType.i32, side * side * sums_pitch)
        is_outlier = k.local("outliers", DType.bool, most_tiles * schedule.mr)
        zeros = k.private("zeros", source.buffer.dtype, channels)
        for vector in k.vectors(channels, schedule.lanes * terms):
            k.store(zeros, vector.index, 0, vector.mask)

        def patch_at(number: Dim) -> _Patch:
            image, *place = unflatten(number, grid)
            corner = tuple(k.bind(i * scheme.outputs) for i in place)
            outputs = (d.minimum(scheme.outputs, n - i) for i, n in zip(corner, window.extents, strict=True))
            return _Patch(k, source, window, zeros, k.bind(image), corner, tuple(outputs))

        def own_features(lanes: int) -> Iterator[Lanes]:
            return k.vectors(features, lanes, first_panel * (width // lanes), own_panels * (width // lanes))

        def store(number: Dim, patch: _Patch, row: Dim, column: Dim, vector: Lanes) -> None:
            position = (row * side + column) * sums_pitch + ((number - top) * panels - first_panel) * width
            index = (patch.image, vector.index, patch.corner[0] + row, patch.corner[1] + column)
            group.store(index, k.let(scheme.finished(sums[position + vector.index])), vector.mask)

        with k.loop(top, bottom) as number:
            patch, first = patch_at(number), k.pointer(data, (number - top) * rows.pitch)
            planes = _Planes(k, k.buffer_at(first.address(), narrow), data_pitch * terms, side)
            peak = _transform_data(patch, scheme, planes, schedule.lanes * terms)
            rows.convert(k, first, side * side, data_pitch)
            if outliers:
                k.store(is_outlier, number - top, outliers.is_among(patch.pixel, peak, patch.outputs))

        pace = k.bind(d.ceildiv(4 * width, d.maximum(end_tile - first_tile, 1)), "pace")
        with k.loop(0, side * side) as position, k.loop(0, own_panels) as panel:
            right = k.pointer(filters, (position * panels + first_panel + panel) * rows.panel_words)
            step = d.choose(d.equal(panel + 1, own_panels), 1 + panels - own_panels, 1)
            with k.loop(first_tile, end_tile) as which:
                tile = tiles.tile(which, data, lambda row: position * data_pitch + (row[0] - top) * rows.pitch)
                following = right.address(step * rows.panel_words)
                ahead = Lookahead(following + (which - first_tile) * k_axes.size * pace, pace)
                result = k.pointer(sums, position * sums_pitch + ((tile.first - top) * panels + panel) * width)
                rows.multiply(tile, k_axes, right, result, panels * width, ahead)

        with k.loop(top, bottom) as number:
            patch = patch_at(number)
            planes = _Planes(k, k.pointer(sums, (number - top) * panels * width), sums_pitch, side)
            is_direct = k.let(is_outlier[number - top]) if outliers else const(False, DType.bool)
            for directly in k.either(is_direct):
                if directly and outliers:
                    outliers.gather(patch.pixel, data)
                    continue
                with k.loop(0, side) as column:
                    line = planes.column(column)
                    _transform(k, scheme.of_products, line, line, own_panels * width, schedule.lanes)
            with k.loop(0, patch.outputs[0]) as row:
                line = planes.row(row)
                for directly in k.either(is_direct):
                    if directly and outliers:
                        with k.loop(0, own_panels) as panel:
                            result = k.pointer(line[0], panel * width)
                            outliers.convolve(data, row, first_panel + panel, result, sums_pitch)
                    else:
                        _transform(k, scheme.of_products, line, line, own_panels * width, schedule.lanes)
                if not is_scattered:
                    with k.loop(0, patch.outputs[1]) as column:
                        for vector in own_features(schedule.lanes):
                            store(number, patch, row, column, vector)

        # Many planes at once would push each other's lines out of the cache before those are full.
        for vector in own_features(_PLANES_AT_ONCE) if is_scattered else ():
            with k.loop(top, bottom) as number:
                patch = patch_at(number)
                with k.nest(patch.outputs) as (row, column):
                    store(number, patch, row, column, vector)


def _transform_data(patch: _Patch, scheme: ToomCook, planes: _Planes, lanes: int) -> Expr:
    """Returns the largest `magnitude` among floats."""
    k, side, channels = patch.k, scheme.inputs, patch.source.type.shape[1]
    peaks = k.variable(const(0, DType.i32), lanes, "peak")

    def of_pixels(values: list[Expr]) -> list[Expr]:
        if patch.zeros.dtype.compute is DType.f32:
            k.assign(peaks, maximum(functools.reduce(maximum, map(magnitude, values)), peaks.value))
        return scheme.of_data(values)

    with k.loop(0, side) as column:
        pixels = [patch.pixel(dim(row), column) for row in range(side)]
        _transform(k, of_pixels, pixels, planes.column(column), channels, lanes)
    with k.loop(0, side) as row:
        line = planes.row(row)
        _transform(k, scheme.of_data, line, line, channels, lanes)
    return k.let(across("max", peaks))


def _transform(
    k: KernelBuilder,
    function: Callable[[list[Expr]], list[Expr]],
    sources: list[Buffer],
    results: list[Buffer],
    channels: Dim,
    lanes: int,
) -> None:
    """Along one line of a patch, for every channel. It may be in place."""
    for vector in k.vectors(channels, lanes):
        values = [k.let(vector.guard(source[vector.index].cast(source.dtype.compute), 0)) for source in sources]
        for result, value in zip(results, function(values), strict=False):
            k.store(result, vector.index, value, vector.mask)
