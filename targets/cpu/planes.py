"""Pooling and convolution in small groups, on planes: vectors along the rows.

An item first copies the lines that a tile of the result reads into memory of its own, with their padding, so that no
tap needs a guard. A pool combines the lines under each row as it copies them, which leaves it one line of taps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma
from ...compiler.ir.dims import ZERO, Dim, Index, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import flatten
from ...compiler.ir.primitives import Conv, Elements, Pool, Window
from ...compiler.ir.scalars import Expr, identity_of
from ...compiler.kernel.builder import KernelBuilder, Lanes
from ...compiler.kernel.ir import Buffer, Variable
from ...compiler.lowering.group import Group
from ...compiler.lowering.totals import Total
from .machines import Machine

_STRIP = 1024  # Columns of the result in a tile.
_TILE_ELEMENTS = 6144
_MAX_UNROLLED_TAPS = 11
_SUMS = 4  # Enough to hide the latency of a multiply-add.


@dataclass(frozen=True)
class _Tile:
    """`rows` by `columns` of the result, from `corner` on. `group` is a pool's channel."""

    image: Dim
    group: Dim
    corner: Index
    rows: Dim
    columns: Dim


class _Planes:
    """A signal is treated as a plane of one row. The tile's results are computed `width` columns at a time."""

    def __init__(self, group: Group, anchor: Step, window: Window, lanes: int, width: int) -> None:
        self.k, self._group = group.k, group
        self._x = group.operands_of(anchor)[0]
        self._is_signal = len(window.kernel) == 1
        self.window = _with_one_row(window) if self._is_signal else window
        self.sizes = (dim(1),) * self._is_signal + self._x.shape[2:]
        self.dtype, self._lanes, self.width = anchor.type.dtype.compute, lanes, width
        # The image's own columns start on a vector's boundary.
        self._margin = -(window.before[-1].value or 0) % lanes
        widest = d.minimum(window.extents[-1], _STRIP)
        self.pitch = self.k.bind(d.round_up(self._margin + self._reach(widest) + lanes, lanes), "pitch")

    def span(self, axis: int) -> Dim:
        return (self.window.kernel[axis] - 1) * self.window.dilations[axis] + 1

    def _reach(self, columns: Dim) -> Dim:
        """The length of line that whole vectors of so many columns read."""
        return (d.round_up(columns, self.width) - 1) * self.window.strides[-1] + self.span(-1)

    def tiles(self, groups: Dim, band: Dim, cycles_per_vector: Dim) -> Iterator[_Tile]:
        k, (*outer, height, width) = self.k, self.window.extents
        grid = [self._x.shape[0], groups, *outer, d.ceildiv(height, band), d.ceildiv(width, _STRIP)]
        vectors = d.minimum(band, height) * d.ceildiv(d.minimum(width, _STRIP), self._lanes)
        with k.parallel(d.product(grid), vectors * cycles_per_vector) as item:
            image, group, *position, down, across = k.locate(item, grid)
            top, left = k.bind(down * band), across * _STRIP
            rows, columns = k.bind(d.minimum(band, height - top)), k.bind(d.minimum(_STRIP, width - left))
            yield _Tile(image, group, (*position, top, left), rows, columns)

    def read(self, tile: _Tile, channel: Dim, line: Index, column: Dim) -> Expr:
        return self._x[tile.image, channel, *line[self._is_signal :], column]

    def copy(self, tile: _Tile, line: Buffer, padding: Expr, value: Callable[[Lanes], Expr] | None) -> None:
        """Fills a line with `value` of the image's columns, and with padding elsewhere."""
        k, lanes = self.k, self._lanes
        first, reach = tile.corner[-1] * self.window.strides[-1] - self.window.before[-1], self._reach(tile.columns)
        start = end = ZERO
        if value:
            start, end = d.clamp(-first, 0, reach), d.clamp(self.sizes[-1] - first, 0, reach)
            with k.loop(0, start, lanes) as place:
                k.store(line, self._margin + place + d.lane(lanes), padding)
            for vector in k.vectors(d.maximum(end - start, 0), lanes):
                columns = Lanes(first + start + vector.index, vector.mask)
                k.store(line, self._margin + start + vector.index, value(columns))
        with k.loop(end, reach, lanes) as place:
            k.store(line, self._margin + place + d.lane(lanes), padding)

    def vectors(self, tile: _Tile) -> Iterator[Dim]:
        with self.k.loop(0, tile.columns, self.width) as first:
            yield first

    def tap(self, line: Buffer, offset: Dim, first: Dim, tap: Dim) -> Expr:
        column = (first + d.lane(self.width)) * self.window.strides[-1] + tap * self.window.dilations[-1]
        return line[offset + self._margin + column]

    def store(self, tile: _Tile, first: Dim, results: Callable[[], Iterator[tuple[Dim, Dim, Expr]]]) -> None:
        """Each result comes after its feature and its row in the tile."""
        (*position, top, left), lanes = tile.corner, first + d.lane(self.width)
        is_whole = dim(1) if self.window.extents[-1] % self.width == 0 else d.at_most(first + self.width, tile.columns)
        for whole in self.k.either(is_whole):
            for feature, row, value in results():
                place = (*position, top + row, left + lanes)[self._is_signal :]
                self._group.store((tile.image, feature, *place), value, 1 if whole else d.less(lanes, tile.columns))


def _with_one_row(window: Window) -> Window:
    return Window(
        (dim(1), *window.kernel),
        (1, *window.strides),
        (1, *window.dilations),
        (ZERO, *window.before),
        (dim(1), *window.extents),
    )


def lower_planes(group: Group, anchor: Step, machine: Machine) -> None:
    primitive, dtype = anchor.primitive, anchor.type.dtype.compute
    assert isinstance(primitive, Conv | Pool)
    lanes = max(machine.lanes(DType.f32 if dtype.bytes < 4 else dtype), 2)
    window = primitive.window
    if isinstance(primitive, Pool):
        _pool(_Planes(group, anchor, window, lanes, lanes), primitive.op, anchor.type.shape[1])
        return
    is_one_row = len(window.kernel) == 1 or window.extents[-2] == 1
    width = lanes * _SUMS if is_one_row and window.extents[-1].high >= lanes * _SUMS else lanes
    _convolve(_Planes(group, anchor, window, lanes, width), group.operands_of(anchor)[1], primitive.groups)


def _pool(planes: _Planes, combiner: str, channels: Dim) -> None:
    k, window, padding = planes.k, planes.window, identity_of(combiner, planes.dtype)
    band = k.bind(d.clamp(_TILE_ELEMENTS // planes.pitch, 1, d.maximum(window.extents[-2], 1)), "band")
    cycles = 2 * (d.product(window.kernel[:-1]) * window.strides[-1] + window.kernel[-1]) + 4
    for tile in planes.tiles(channels, band, cycles):
        lines = k.private("lines", planes.dtype, band * planes.pitch)
        with k.loop(0, tile.rows) as row:
            position = (*tile.corner[:-2], tile.corner[-2] + row)
            taps = [_taps_inside(k, window, axis, i, planes.sizes[axis]) for axis, i in enumerate(position)]
            combined = functools.partial(_combined_lines, planes, tile, combiner, taps)
            planes.copy(tile, k.pointer(lines, row * planes.pitch), padding, combined)
        with k.loop(0, tile.rows) as row:
            for first in planes.vectors(tile):
                total = Total(k, combiner, planes.dtype, planes.width)
                for tap in _each_tap(k, window.kernel[-1]):
                    total.include(k.let(planes.tap(lines, row * planes.pitch, first, tap)))
                results = [(tile.group, row, total.finish().value)]
                planes.store(tile, first, results.__iter__)


@dataclass(frozen=True)
class _Taps:
    """Along one axis, `count` taps lie on the image. The first reads at `start`."""

    start: Dim
    count: Dim


def _taps_inside(k: KernelBuilder, window: Window, axis: int, position: Dim, size: Dim) -> _Taps:
    corner, gap = position * window.strides[axis] - window.before[axis], window.dilations[axis]
    skipped = d.maximum(d.ceildiv(-corner, gap), 0)
    end = d.minimum(d.ceildiv(size - corner, gap), window.kernel[axis])
    return _Taps(k.bind(corner + skipped * gap), k.bind(d.maximum(end - skipped, 0)))


def _combined_lines(planes: _Planes, tile: _Tile, combiner: str, taps: list[_Taps], columns: Lanes) -> Expr:
    k, padding = planes.k, identity_of(combiner, planes.dtype)
    total = Total(k, combiner, planes.dtype, columns.index.width)
    with k.nest([along.count for along in taps]) as numbers:
        gaps = planes.window.dilations
        line = tuple(along.start + number * gap for along, number, gap in zip(taps, numbers, gaps, strict=False))
        total.include(k.let(columns.guard(planes.read(tile, tile.group, line, columns.index), padding)))
    return total.finish().value


def _each_tap(k: KernelBuilder, count: Dim) -> Iterator[Dim]:
    if count.value is not None and count.value <= _MAX_UNROLLED_TAPS:
        yield from map(dim, range(count.value))
    else:
        with k.loop(0, count) as tap:
            yield tap


def _convolve(planes: _Planes, w: Elements, groups: int) -> None:
    """All the features of a group at once, for a run of rows that share their loads."""
    k, window, stride = planes.k, planes.window, planes.window.strides[-2]
    features, height = int(w.shape[0]) // groups, window.extents[-2]
    run = min(_SUMS if features <= 2 else _SUMS // 2, max(height.high, 1))
    sheets = (w.shape[1], *window.kernel[:-2])
    fitting = _TILE_ELEMENTS // (planes.pitch * stride * d.product(sheets))
    band = k.bind(d.round_up(d.minimum(d.maximum(fitting, planes.span(-2)), d.maximum(height, 1)), run), "band")
    sheet_size = k.bind(((band - 1) * stride + planes.span(-2)) * planes.pitch)
    for tile in planes.tiles(dim(groups), band, features * d.product(w.shape[1:]) + 8):
        lines = k.private("lines", planes.dtype, d.product(sheets) * sheet_size)
        with k.nest(sheets) as sheet, k.loop(0, (d.round_up(tile.rows, run) - 1) * stride + planes.span(-2)) as number:
            line = k.pointer(lines, flatten(sheet, sheets) * sheet_size + number * planes.pitch)
            *outer, top, _ = window.source(tile.corner, (*sheet[1:], ZERO, ZERO))
            _copy_line(planes, tile, line, tile.group * w.shape[1] + sheet[0], (*outer, top + number))
        with k.loop(0, tile.rows, run) as row:
            for first in planes.vectors(tile):
                zero = identity_of("add", planes.dtype)
                sums = [[k.variable(zero, planes.width, "sum") for _ in range(run)] for _ in range(features)]
                with k.nest(sheets) as sheet:
                    start = k.pointer(lines, flatten(sheet, sheets) * sheet_size + row * stride * planes.pitch)
                    _add_taps(planes, start, first, sums, functools.partial(_weight, w, tile.group * features, sheet))
                _store_sums(planes, tile, row, first, sums)


def _copy_line(planes: _Planes, tile: _Tile, line: Buffer, channel: Dim, source: Index) -> None:
    def value(columns: Lanes) -> Expr:
        return columns.guard(planes.read(tile, channel, source, columns.index), 0)

    for is_inside in planes.k.either(d.product(map(d.within, source, planes.sizes))):
        planes.copy(tile, line, identity_of("add", planes.dtype), value if is_inside else None)


def _weight(w: Elements, first_feature: Dim, sheet: Index, feature: int, row: Dim, column: Dim) -> Expr:
    taps = (*sheet[1:], row, column)
    return w[first_feature + feature, sheet[0], *taps[2 - len(w.shape) :]]


def _add_taps(
    planes: _Planes, lines: Buffer, first: Dim, sums: list[list[Variable]], weight: Callable[[int, Dim, Dim], Expr]
) -> None:
    """Column by column of the filter, and down each."""
    k, window = planes.k, planes.window
    height, gap = window.kernel[-2], window.dilations[-2]
    unrolled = height.value if height.value is not None and height.value <= _MAX_UNROLLED_TAPS else 1
    uses: dict[int, list[tuple[int, int]]] = {}
    for tap in range(unrolled):
        for row in range(len(sums[0])):
            uses.setdefault(row * window.strides[-2] + tap * gap, []).append((tap, row))
    with k.nest([window.kernel[-1], height // unrolled]) as (column, block):
        weights = [
            [k.let(weight(number, block + tap, column)) for tap in range(unrolled)] for number in range(len(sums))
        ]
        for line in sorted(uses):
            value = k.let(planes.tap(lines, (block * gap + line) * planes.pitch, first, column))
            for tap, row in uses[line]:
                for feature, totals in zip(weights, sums, strict=True):
                    k.assign(totals[row], fma(value, feature[tap], totals[row].value))


def _store_sums(planes: _Planes, tile: _Tile, top: Dim, first: Dim, sums: list[list[Variable]]) -> None:
    """Through memory, so that the epilogue is written once rather than for each sum."""
    k, width, features, run = planes.k, planes.width, len(sums), len(sums[0])
    staged = k.local("sums", planes.dtype, features * run * width)
    for number, total in enumerate(total for totals in sums for total in totals):
        k.store(staged, number * width + d.lane(width), total.value)

    def results() -> Iterator[tuple[Dim, Dim, Expr]]:
        with k.nest([features, d.minimum(run, tile.rows - top)]) as (feature, row):
            yield tile.group * features + feature, top + row, staged[(feature * run + row) * width + d.lane(width)]

    planes.store(tile, first, results)
