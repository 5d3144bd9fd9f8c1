"""Cuts a matrix product into tiles, and orders them for the caches and the threads.

A group of panels stays in the second-level cache while every tile of a band of rows passes it, and the
next group is prefetched meanwhile. A tile's rows stay in the first level while they pass the group's panels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, Shape
from ...compiler.ir.indexing import unflatten
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.builder import KernelBuilder, Lanes
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import VIRTUAL_LANES
from .machines import Machine
from .rows import RowTiles, even_parts
from .tiles import Depth, Lookahead, cycles_of_tile

_CYCLES_PER_ITEM = 2048
_WORTH_PREFETCHING = 32
# The rows of a band are read again for each group, so they should fit the last level of cache.
_BAND_BYTES = 4 << 20


@dataclass(frozen=True)
class Product:
    """For each index into `batch`: [*rows, depth] by [depth, columns].

    `row_start` gives the offset in `left` from the batch's and the row's index, and `matrix` the number
    of the batch's matrix in `panels`. `index` places a result in the group's domain, from the same and its column.
    """

    batch: Shape
    rows: Shape
    depth: Depth
    columns: Dim
    left: Buffer
    row_start: Callable[[Index, Index], Dim]
    panels: Buffer
    matrix: Callable[[Index], Dim]
    index: Callable[[Index, Index, Dim], Index]


def multiply(fused: Group, machine: Machine, product: Product) -> None:
    k, dtype, depth = fused.k, product.left.dtype, product.depth.size
    width, tiles = machine.panel_width(dtype), RowTiles(k, machine, d.product(product.rows))
    panels, tile_cycles = d.ceildiv(product.columns, width), cycles_of_tile(machine, depth)

    # With few tiles to pass it, a group is a few panels only: it is streamed rather than kept.
    room = d.minimum(machine.cache_bytes // 4 // d.maximum(depth * width * dtype.bytes, 1), tiles.count)
    groups, group = even_parts(k, panels, room)
    bands, band = even_parts(k, tiles.count, _BAND_BYTES // d.maximum(depth * machine.tile_rows * dtype.bytes, 1))
    items, stack = even_parts(k, band, _CYCLES_PER_ITEM // (group * tile_cycles))
    pace = k.bind(d.ceildiv(2 * width, band), "pace")

    grid = [*product.batch, bands, groups, items]
    with k.parallel(d.product(grid), stack * group * tile_cycles) as item:
        *indices, which_band, which_group, which_item = k.locate(item, grid)
        batch = tuple(indices)
        matrix = k.pointer(product.panels, product.matrix(batch) * panels * depth * width)
        staged = k.local("staged", dtype, machine.tile_rows * width)
        first_panel, first_tile = which_group * group, which_band * band

        def row_start(row: Dim) -> Dim:
            return product.row_start(batch, unflatten(row, product.rows))

        with k.loop(which_item * stack, d.minimum((which_item + 1) * stack, band, tiles.count - first_tile)) as number:
            tile = tiles.tile(first_tile + number, product.left, row_start)
            with k.loop(first_panel, d.minimum(first_panel + group, panels)) as panel:
                passed = (number * group + panel - first_panel) * d.ceildiv(depth, 2) * pace
                ahead = Lookahead(k.pointer(matrix, (first_panel + group) * depth * width + passed), pace)
                if depth.high >= _WORTH_PREFETCHING:
                    with k.loop(0, tile.height) as row:
                        index = product.index(batch, unflatten(k.bind(tile.first + row), product.rows), panel * width)
                        fused.prefetch(index)
                tile.multiply(product.depth, k.pointer(matrix, panel * depth * width), staged, width, ahead)
                for row, columns, value in staged_results(k, staged, tile.height, panel, width, product.columns):
                    index = unflatten(k.bind(tile.first + row), product.rows)
                    fused.store(product.index(batch, index, columns.index), value, columns.mask)


def staged_results(
    k: KernelBuilder, staged: Buffer, height: Dim, panel: Dim, width: int, columns: Dim
) -> Iterator[tuple[Dim, Lanes, Expr]]:
    """The rows, columns and values of a tile. As a loop, an epilogue is written once and has every register."""
    lanes = math.gcd(width, VIRTUAL_LANES)
    for vector in k.vectors(columns, lanes, panel * (width // lanes), width // lanes):
        with k.loop(0, height) as row:
            yield row, vector, staged[(row - panel) * width + vector.index]
