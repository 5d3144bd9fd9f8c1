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
from ...compiler.ir.scalars import Expr, estimate
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.loops import VIRTUAL_LANES
from .machines import Machine
from .tiles import Depth, Lookahead, multiply_tile

_CYCLES_PER_ITEM = 2048
# The rows of a band are read again for each group, so they should fit the last level of cache.
_BAND_BYTES = 4 << 20


@dataclass(frozen=True)
class Product:
    """For each index into `batch`: [*rows, depth] by [depth, columns].

    `row_start` gives the offset in `left` from the batch's and the row's index, and `matrix` the number
    of the batch's matrix in `panels`. `store` takes the same indices, the columns, their sums and a mask.
    """

    batch: Shape
    rows: Shape
    depth: Depth
    columns: Dim
    left: Buffer
    row_start: Callable[[Index, Index], Dim]
    panels: Buffer
    matrix: Callable[[Index], Dim]
    store: Callable[[Index, Index, Dim, Expr, Dim], None]


def multiply(k: KernelBuilder, machine: Machine, product: Product) -> None:
    dtype, depth, rows = product.left.dtype, product.depth.size, d.product(product.rows)
    width = machine.panel_width(dtype)
    panels, tiles = d.ceildiv(product.columns, width), k.bind(d.ceildiv(rows, machine.tile_rows), "tiles")
    tile_cycles = depth * (machine.tile_rows * machine.tile_vectors // 2) + 64

    # With few tiles to pass it, a group is a few panels only: it is streamed rather than kept.
    room = d.minimum(machine.cache_bytes // 4 // d.maximum(depth * width * dtype.bytes, 1), tiles)
    groups, group = _even_parts(k, panels, room)
    bands, band = _even_parts(k, tiles, _BAND_BYTES // d.maximum(depth * machine.tile_rows * dtype.bytes, 1))
    items, stack = _even_parts(k, band, _CYCLES_PER_ITEM // (group * tile_cycles))
    pace = k.bind(d.ceildiv(2 * width, d.maximum(band, 1)), "pace")

    grid = [*product.batch, bands, groups, items]
    with k.parallel(d.product(grid), stack * group * tile_cycles) as item:
        *indices, which_band, which_group, which_item = (k.bind(i) for i in unflatten(item, grid))
        batch = tuple(indices)
        matrix = k.pointer(product.panels, product.matrix(batch) * panels * depth * width)
        staged = k.local("staged", dtype, machine.tile_rows * width)
        first_panel, first_tile = which_group * group, which_band * band
        end = k.bind(d.minimum((which_item + 1) * stack, band, tiles - first_tile))
        with k.loop(which_item * stack, end) as tile:
            first, height = _rows_of(k, first_tile + tile, rows, tiles)
            last_rows = (k.bind(first + d.minimum(number, height - 1)) for number in range(machine.tile_rows))
            starts = [k.pointer(product.left, product.row_start(batch, unflatten(i, product.rows))) for i in last_rows]
            with k.loop(first_panel, d.minimum(first_panel + group, panels)) as panel:
                passed = (tile * group + panel - first_panel) * d.ceildiv(depth, 2) * pace
                ahead = Lookahead(k.pointer(matrix, (first_panel + group) * depth * width + passed), pace)
                right = k.pointer(matrix, panel * depth * width)
                for count in _by_height(k, height, _heights(machine, rows)):
                    sums = multiply_tile(k, machine, starts[:count], product.depth, right, ahead)
                    for number, total in enumerate(total for row in sums for total in row):
                        k.store(staged, number * total.width + d.lane(total.width), total.value)
                # The epilogue is a loop, so that its code is written once and has every register.
                lanes = math.gcd(width, VIRTUAL_LANES)
                for columns in k.vectors(product.columns, lanes, panel * (width // lanes), width // lanes):
                    with k.loop(0, height) as row:
                        value = staged[(row - panel) * width + columns.index]
                        product.store(
                            batch, unflatten(k.bind(first + row), product.rows), columns.index, value, columns.mask
                        )


def _even_parts(k: KernelBuilder, total: Dim, most: Dim) -> tuple[Dim, Dim]:
    """The number and the size of the parts, when none may be over `most` or empty."""
    count = k.bind(d.ceildiv(total, d.maximum(most, 1)), "parts")
    return count, k.bind(d.maximum(d.ceildiv(total, d.maximum(count, 1)), 1), "part")


def _rows_of(k: KernelBuilder, tile: Dim, rows: Dim, tiles: Dim) -> tuple[Dim, Dim]:
    """Its first row and its height. Heights differ by 1 at most, since a low tile waits on its own sums."""
    low = k.bind(rows // d.maximum(tiles, 1))
    taller = k.bind(rows - low * tiles)
    return k.bind(d.maximum(tile * low + d.minimum(tile, taller), 0)), k.bind(d.maximum(low + d.less(tile, taller), 1))


def _heights(machine: Machine, rows: Dim) -> list[int]:
    """The tiles worth having code for, in rising order. One that is too tall repeats its last row."""
    full = machine.tile_rows
    if rows.value:
        tiles = -(-rows.value // full)
        return sorted({rows.value // tiles, -(-rows.value // tiles)})
    is_thin = estimate(rows, typical=1) < (full - 1) * (full - 2)
    return [full // 3, 2 * full // 3, full - 1, full] if is_thin else [full - 1, full]


def _by_height(k: KernelBuilder, height: Dim, choices: list[int]) -> Iterator[int]:
    """Branches to the least of `choices` that is enough."""
    *lower, tallest = choices
    for needs_tallest in k.either(d.less(lower[-1], height)) if lower else [True]:
        yield from [tallest] if needs_tallest else _by_height(k, height, lower)
