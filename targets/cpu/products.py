"""Cuts a matrix product into tiles, and orders them for the caches and the threads.

A group of panels stays in the second-level cache while every tile of a band of rows passes it, and the
next group is prefetched meanwhile. A tile's rows stay in the first level while they pass the group's panels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import unflatten
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.builder import KernelBuilder, Lanes
from ...compiler.kernel.ir import THREADS, Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import VIRTUAL_LANES
from .machines import Machine
from .panels import Panel, Panels
from .rows import PanelProduct, RowTiles, Tile, divides, even_parts
from .tiles import Depth, Lookahead, cycles_of_tile

_CYCLES_PER_ITEM = 2048
# The rows of a band are read again for each group, so they should fit the last level of cache.
_BAND_BYTES = 4 << 20
# How many tiles must share a group of computed panels for the computing not to matter.
_TILES_PER_WIDENING = 48
_DEPTH_WORTH_PREFETCHING = 32


@dataclass(frozen=True)
class Product:
    """For each index into `batch`: [*rows, depth] by [depth, columns].

    `row_start` gives the offset in `left` from the batch's and the row's index. `index` places a result in
    the fused group's domain, from the same and its column. `multiplier` replaces a tile's own way to multiply.
    """

    batch: Shape
    rows: Shape
    depth: Depth
    columns: Dim
    left: Buffer
    row_start: Callable[[Index, Index], Dim]
    right: Panels
    index: Callable[[Index, Index, Dim], Index]
    multiplier: Callable[[Tile, Depth], PanelProduct] | None = None


def multiply(fused: Group, machine: Machine, product: Product) -> None:
    k, dtype, depth, right = fused.k, product.left.dtype, product.depth.size, product.right
    width, tiles = machine.panel_width(dtype), RowTiles(k, machine, product.rows)
    tile_cycles, bytes_per_step = cycles_of_tile(machine, depth), dtype.bytes * d.maximum(depth, 1)

    # With few tiles to pass it, a group is a few panels only: it is streamed rather than kept.
    room = d.minimum(machine.cache_bytes // 4 // (bytes_per_step * width), tiles.count)
    most_tiles = _BAND_BYTES // (bytes_per_step * machine.tile_rows)
    if right.is_computed:  # An item is then a whole band, so there must be enough of those to share out.
        most_tiles = d.minimum(most_tiles, _TILES_PER_WIDENING)
        room = d.minimum(room, right.count * d.ceildiv(tiles.count, _TILES_PER_WIDENING) // (4 * THREADS))
    groups, group = even_parts(k, right.count, room)
    bands, band = even_parts(k, tiles.count, most_tiles)
    items, stack = (
        (dim(1), band) if right.is_computed else even_parts(k, band, _CYCLES_PER_ITEM // (group * tile_cycles))
    )
    pace = k.bind(d.ceildiv(right.bytes // d.maximum(depth, 1), band), "pace")

    grid = [*product.batch, bands, groups, items]
    with k.parallel(d.product(grid), stack * group * tile_cycles) as item:
        *indices, which_band, which_group, which_item = k.locate(item, grid)
        batch, first_panel, first_tile = tuple(indices), k.bind(which_group * group), k.bind(which_band * band)
        panels = k.bind(d.minimum(group, right.count - first_panel))
        following = right.panel(k, batch, first_panel + group).start.address()
        staged = k.local("staged", dtype, machine.tile_rows * width)
        if right.is_computed:
            # A single tile computes its panels in registers instead.
            is_shared, widened = d.less(1, tiles.count), k.private("widened", dtype, group * depth * width)
            with k.branch(is_shared), k.loop(0, panels) as number:
                _widen(k, right.panel(k, batch, first_panel + number), widened, number * depth, depth, machine)

        with k.loop(which_item * stack, d.minimum((which_item + 1) * stack, band, tiles.count - first_tile)) as which:
            tile = tiles.tile(first_tile + which, product.left, functools.partial(product.row_start, batch))
            row_index = _row_indices(fused, product, batch, tiles, tile)
            by_panel = product.multiplier(tile, product.depth) if product.multiplier else None

            def place(row: Dim, column: Dim) -> Index:
                return product.index(batch, row_index(row), column)

            with k.loop(0, panels) as number:
                panel = k.bind(first_panel + number)
                if depth.high >= _DEPTH_WORTH_PREFETCHING:
                    with k.loop(0, tile.height) as row:
                        fused.prefetch(place(row, panel * width))
                ahead = Lookahead(following + (which * group + number) * depth * pace, pace)
                for is_widened in k.either(is_shared) if right.is_computed else [False]:
                    if is_widened:
                        source = Panel.stored(k.pointer(widened, number * depth * width), width)
                    else:
                        source = right.panel(k, batch, panel)
                    chosen = tile.among_several() if is_widened else tile.alone() if right.is_computed else tile
                    if by_panel:
                        by_panel(panel, source, staged, ahead)
                    else:
                        chosen.multiply(product.depth, source, staged, width, ahead)
                for row, columns, value in staged_results(k, staged, tile.height, panel, width, product.columns):
                    fused.store(place(row, columns.index), value, columns.mask)


def _row_indices(fused: Group, product: Product, batch: Index, tiles: RowTiles, tile: Tile) -> Callable[[Dim], Index]:
    """Where the epilogue would have to divide to place a row, the indices are found once for all the panels."""
    k, rank, general = fused.k, len(product.rows), d.symbol("any_row")
    if not divides(general, *fused.placed(product.index(batch, unflatten(general, product.rows), ZERO))):
        return lambda row: unflatten(k.bind(tile.first + row), product.rows)
    table = k.local("rows", DType.i64, len(tile.starts) * rank)
    for position, i in enumerate(i for index in tiles.indices(tile) for i in index):
        k.store(table, position, i)
    return lambda row: tuple(
        ZERO if extent == 1 else k.position(table[row * rank + axis], extent)
        for axis, extent in enumerate(product.rows)
    )


def _widen(k: KernelBuilder, panel: Panel, result: Buffer, first_step: Dim, depth: Dim, machine: Machine) -> None:
    lanes, width = machine.lanes(result.dtype), machine.panel_width(result.dtype)
    with k.loop(0, depth) as step:
        for start in range(0, width, lanes):
            k.store(
                result, (first_step + step) * width + start + d.lane(lanes), panel.read(step, start + d.lane(lanes))
            )


def staged_results(
    k: KernelBuilder, staged: Buffer, height: Dim, panel: Dim, width: int, columns: Dim
) -> Iterator[tuple[Dim, Lanes, Expr]]:
    """The rows, columns and values of a tile. As a loop, an epilogue is written once and has every register."""
    lanes = math.gcd(width, VIRTUAL_LANES)
    for vector in k.vectors(columns, lanes, panel * (width // lanes), width // lanes):
        with k.loop(0, height) as row:
            yield row, vector, staged[(row - panel) * width + vector.index]
