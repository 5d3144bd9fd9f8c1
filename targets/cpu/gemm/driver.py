"""Cuts a product into tiles, and orders them for the caches and the threads.

A group of panels stays in the second-level cache while every tile of a band of rows passes it, and the
next group is prefetched meanwhile. A tile's rows stay in the first level while they pass the group's panels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import unflatten
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import THREADS, Buffer
from ....compiler.lowering.group import Group
from .k_axes import KAxes
from .microkernel import Lookahead
from .operands import Operands
from .panels import Panel
from .row_tiles import RowTile, RowTiles, divides, even_parts
from .schedule import Schedule

_CYCLES_PER_ITEM = 2048
# The rows of a band are read again for each group, so they should fit the last level of cache.
_BAND_BYTES = 4 << 20
# How many tiles must share a group of computed panels for the computing not to matter.
_TILES_PER_WIDENING = 48
_STEPS_WORTH_PREFETCHING = 32
_TILES_OF_A_DEEP_ITEM, _PANELS_OF_A_DEEP_ITEM = 8, 16


@dataclass(frozen=True)
class Gemm:
    """For each index into `batch`: [*rows, K] by [K, columns].

    `row_start` gives the offset in the left operand from the batch's and the row's index. `index` places a result in
    the fused group's domain, from the same and its column.
    """

    operands: Operands
    batch: Shape
    rows: Shape
    k_axes: KAxes
    columns: Dim
    row_start: Callable[[Index, Index], Dim]
    index: Callable[[Index, Index, Dim], Index]


@dataclass(frozen=True)
class _Blocking:
    """How many of each there are, and the size of one: panels in a group, and tiles in a band and in a stack."""

    groups: Dim
    group: Dim
    bands: Dim
    band: Dim
    stacks: Dim
    stack: Dim

    @staticmethod
    def of(k: KernelBuilder, gemm: Gemm, tiles: Dim) -> _Blocking:
        schedule, right, steps = gemm.operands.schedule, gemm.operands.right, gemm.k_axes.size
        row_bytes = schedule.microkernel.accumulator.bytes * d.maximum(steps, 1)
        # With few tiles to pass it, a group is a few panels only: it is streamed rather than kept.
        most_panels = d.minimum(schedule.cache_bytes // 4 // (row_bytes * schedule.nr), tiles)
        most_tiles = _BAND_BYTES // (row_bytes * schedule.mr)
        if right.is_computed:  # An item is then a whole band, so there must be enough of those to share out.
            most_tiles = d.minimum(most_tiles, _TILES_PER_WIDENING)
            most_panels = d.minimum(most_panels, right.count * d.ceildiv(tiles, _TILES_PER_WIDENING) // (4 * THREADS))
        groups, group = even_parts(k, right.count, most_panels)
        bands, band = even_parts(k, tiles, most_tiles)
        if right.is_computed:
            return _Blocking(groups, group, bands, band, dim(1), band)
        stacks, stack = even_parts(k, band, _CYCLES_PER_ITEM // (group * schedule.cycles(steps)))
        return _Blocking(groups, group, bands, band, stacks, stack)


def write_gemm(fused: Group, gemm: Gemm) -> None:
    k, operands, steps = fused.k, gemm.operands, gemm.k_axes.size
    schedule, right, width = operands.schedule, operands.right, operands.schedule.nr
    tiles = RowTiles(k, schedule, gemm.rows)
    if _is_deep(gemm):
        _write_deep_gemm(fused, gemm, tiles)
        return
    cut = _Blocking.of(k, gemm, tiles.count)
    pace = k.bind(d.ceildiv(right.bytes // d.maximum(steps, 1), cut.band), "pace")

    grid = [*gemm.batch, cut.bands, cut.groups, cut.stacks]
    with k.parallel(d.product(grid), cut.stack * cut.group * schedule.cycles(steps)) as item:
        *indices, band, group, stack = k.locate(item, grid)
        batch = tuple(indices)
        first_panel, first_tile = k.bind(group * cut.group), k.bind(band * cut.band)
        panels = k.bind(d.minimum(cut.group, right.count - first_panel))
        following = right.panel(k, batch, first_panel + cut.group).start.address()
        staged = k.local("staged", operands.result, schedule.mr * width)
        if right.is_computed:
            # A single tile computes its panels in registers instead.
            is_shared = d.less(1, tiles.count)
            widened = k.private("widened", right.element.dtype, cut.group * steps * width)
            with k.branch(is_shared), k.loop(0, panels) as number:
                source = right.panel(k, batch, first_panel + number)
                _widen(k, source, k.pointer(widened, number * steps * width), steps, schedule)

        end = d.minimum((stack + 1) * cut.stack, cut.band, tiles.count - first_tile)
        with k.loop(stack * cut.stack, end) as which:
            tile = tiles.tile(first_tile + which, operands.left.buffer, functools.partial(gemm.row_start, batch))
            row_index = _row_indices(fused, gemm, batch, tiles, tile)
            multiply = operands.for_tile(tile, gemm.k_axes, batch)
            with k.loop(0, panels) as number:
                panel = k.bind(first_panel + number)
                if steps.high >= _STEPS_WORTH_PREFETCHING:
                    with k.loop(0, tile.height) as row:
                        fused.prefetch(gemm.index(batch, row_index(row), panel * width))
                ahead = Lookahead(following + (which * cut.group + number) * steps * pace, pace)
                source = right.panel(k, batch, panel)
                for is_widened in k.either(is_shared) if right.is_computed else [False]:
                    if is_widened:
                        copy = Panel.stored(k.pointer(widened, number * steps * width), width)
                        multiply(tile.among_several(), panel, copy, staged, ahead)
                    else:
                        multiply(tile.alone() if right.is_computed else tile, panel, source, staged, ahead)
                for row, columns, value in tile.results(staged, panel, gemm.columns):
                    result = operands.finish(source, gemm.k_axes, columns.index - panel * width, value)
                    fused.store(gemm.index(batch, row_index(row), columns.index), result, columns.mask)


def _is_deep(gemm: Gemm) -> bool:
    """Whether K is sure to be summed in blocks, and many rows meet panels that are plain floats."""
    operands = gemm.operands
    is_plain = type(operands) is Operands and not operands.right.is_computed
    is_blocked = operands.schedule.steps_per_block(dim(gemm.k_axes.size.low)) is not None
    return is_plain and is_blocked and d.product(gemm.rows).high > operands.schedule.mr


def _write_deep_gemm(fused: Group, gemm: Gemm, tiles: RowTiles) -> None:
    """No whole panel fits the cache. So a block of K meets all the tiles of an item, whose sums wait in memory."""
    k, operands, steps = fused.k, gemm.operands, gemm.k_axes.size
    schedule, right, width = operands.schedule, operands.right, operands.schedule.nr
    stacks, stack = even_parts(k, tiles.count, _TILES_OF_A_DEEP_ITEM)
    groups, group = even_parts(k, right.count, d.minimum(_PANELS_OF_A_DEEP_ITEM, right.count * stacks // (4 * THREADS)))
    grid = [*gemm.batch, groups, stacks]
    with k.parallel(d.product(grid), stack * group * schedule.cycles(steps)) as item:
        *indices, which_group, which_stack = k.locate(item, grid)
        batch = tuple(indices)
        first_panel, first_tile = k.bind(which_group * group), k.bind(which_stack * stack)
        counts = [d.minimum(group, right.count - first_panel), d.minimum(stack, tiles.count - first_tile)]
        sums = k.private("sums", operands.result, group * stack * schedule.mr * width)

        def each_tile() -> Iterator[tuple[Dim, Dim, RowTile, Buffer]]:
            with k.nest(counts) as (number, which):
                tile = tiles.tile(first_tile + which, operands.left.buffer, functools.partial(gemm.row_start, batch))
                own = k.pointer(sums, (number * stack + which) * schedule.mr * width)
                yield k.bind(first_panel + number), which, tile, own

        pace = k.bind(d.ceildiv(width * right.element.dtype.bytes, stack), "pace")
        for block in gemm.k_axes.blocks(k, schedule.steps_per_block(steps)):
            for panel, which, tile, own in each_tile():
                following = right.panel(k, batch, panel + 1).start.address(block.first.number * width)
                ahead = Lookahead(following + (which * block.size - block.first.number) * pace, pace)
                tile.multiply(block, right.panel(k, batch, panel), own, width, ahead)
        for panel, _, tile, own in each_tile():
            for row, columns, value in tile.results(own, panel, gemm.columns):
                index = unflatten(k.bind(tile.first + row), gemm.rows)
                fused.store(gemm.index(batch, index, columns.index), value, columns.mask)


def _row_indices(fused: Group, gemm: Gemm, batch: Index, tiles: RowTiles, tile: RowTile) -> Callable[[Dim], Index]:
    """Where the epilogue would have to divide to place a row, the indices are found once for all the panels."""
    k, rank, general = fused.k, len(gemm.rows), d.symbol("any_row")
    if not divides(general, *fused.placed(gemm.index(batch, unflatten(general, gemm.rows), ZERO))):
        return lambda row: unflatten(k.bind(tile.first + row), gemm.rows)
    table = k.local("rows", DType.i64, len(tile.starts) * rank)
    for position, i in enumerate(i for index in tiles.indices(tile) for i in index):
        k.store(table, position, i)
    return lambda row: tuple(
        ZERO if extent == 1 else k.position(table[row * rank + axis], extent) for axis, extent in enumerate(gemm.rows)
    )


def _widen(k: KernelBuilder, panel: Panel, result: Buffer, steps: Dim, schedule: Schedule) -> None:
    lane = d.lane(schedule.lanes)
    for body in KAxes((steps,), (dim(1),)).by_words(k, panel.steps_per_word):
        for step in body:
            for start in range(0, schedule.nr, schedule.lanes):
                k.store(result, step.number * schedule.nr + start + lane, panel.read(step.number, start + lane))
