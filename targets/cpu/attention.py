"""Attention in one kernel. A block of queries gets its scores, their softmax and its result while all are in cache.

Only a block's rows of the score matrix ever exist, so memory grows linearly with the length.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import fma, is_nan, where
from ...compiler.ir.attention import Attention
from ...compiler.ir.dims import ZERO, Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.expansions.shortcuts import softmax_weight
from ...compiler.ir.fused import Step
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, const, identity_of
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.loops import VIRTUAL_LANES
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from ...compiler.lowering.totals import across
from .gemm.formats import plain_schedule
from .gemm.k_axes import KAxes
from .gemm.panels import panels_of
from .gemm.row_tiles import RowTiles, even_parts
from .gemm.schedule import Schedule
from .machines import Machine

_TILES_PER_BLOCK = 4
# Enough independent work to hide the exponential's latency; the same on every CPU, since it orders a sum.
_LANES = 32


def lower_attention(group: Group, anchor: Step, machine: Machine) -> bool:
    attention, operands = anchor.primitive, group.operands_of(anchor)
    assert isinstance(attention, Attention)
    rows, length = operands[0].shape[-2], operands[1].shape[-1]
    # With as many keys as queries there is no cache, and one query is not worth its own code.
    for is_alone in group.k.either(ZERO if rows == length else d.equal(rows, 1)):
        (_one_query if is_alone else _blocks_of_queries)(group, attention, operands, machine)
    return True


def _one_query(group: Group, attention: Attention, operands: list[Elements], machine: Machine) -> None:
    """A step of decoding uses each key and value once, so it reads them where they lie."""
    k, (q, keys, values, *extras) = group.k, operands
    (*heads, _, depth), (length, features) = q.shape, values.shape[-2:]
    with k.parallel(d.product(heads), length * (depth + features) // machine.lanes(DType.f32) + 64) as item:
        head = k.locate(item, heads)
        query, line = (k.private("line", DType.f32, d.round_up(size, _LANES)) for size in (depth, length))
        for lanes in k.vectors(depth, VIRTUAL_LANES):
            k.store(query, lanes.index, q[*head, ZERO, lanes.index], lanes.mask)
        with k.loop(0, length) as key:
            products = k.variable(const(0, DType.f32), VIRTUAL_LANES if depth != 1 else 1, "product")
            for lanes in k.vectors(depth, VIRTUAL_LANES):
                terms = fma(query[lanes.index], keys[*head, lanes.index, key], products.value)
                k.assign(products, lanes.guard(terms, products.value))
            k.store(line, key, across("add", products))
        factor = k.let(_weigh(k, attention, (*head, ZERO), line, length, extras))
        for lanes in k.vectors(features, _LANES):
            total = k.variable(const(0, DType.f32), lanes.index.width, "sum")
            with k.loop(0, length) as key:
                k.assign(total, fma(line[key], lanes.guard(values[*head, key, lanes.index], 0), total.value))
            group.store((*head, ZERO, lanes.index), total.value * factor, lanes.mask)


def _blocks_of_queries(group: Group, attention: Attention, operands: list[Elements], machine: Machine) -> None:
    k, (q, keys, values, *extras) = group.k, operands
    (*heads, rows, depth), (length, features) = q.shape, values.shape[-2:]
    # Both products share the tiles of rows, so only the width can follow the head's.
    schedule = plain_schedule(machine, DType.f32)
    mixing = schedule.with_vectors(_vectors_for(features, schedule))
    width, value_width = schedule.nr, mixing.nr
    queries = Strided.behind(q) or materialise(k, q)
    packed_keys, packed_values = panels_of(group, keys, width), panels_of(group, values, value_width)
    key_panels, value_panels = packed_keys.count, packed_values.count
    pitch, tiles = k.bind(d.round_up(key_panels * width, _LANES), "pitch"), RowTiles(k, schedule, (rows,))
    blocks, block = even_parts(k, tiles.count, _TILES_PER_BLOCK)
    most_rows = _TILES_PER_BLOCK * schedule.mr

    grid = [*heads, blocks]
    with k.parallel(d.product(grid), block * key_panels * schedule.cycles(depth + features)) as item:
        *head, which = k.locate(item, grid)
        first_tile, end_tile = k.bind(which * block), k.bind(d.minimum((which + 1) * block, tiles.count))
        top = tiles.first_row(first_tile)
        scores = k.private("scores", DType.f32, most_rows * pitch)
        factors = k.local("factors", DType.f32, most_rows)
        staged = k.local("staged", DType.f32, schedule.mr * width)

        with k.loop(first_tile, end_tile) as number:
            tile = tiles.tile(number, queries.buffer, lambda row: queries.offset((*head, *row, ZERO)))
            with k.loop(0, key_panels) as panel:
                result = k.pointer(scores, (tile.first - top) * pitch + panel * width)
                tile.multiply(
                    KAxes((depth,), queries.strides[-1:]), packed_keys.panel(k, tuple(head), panel), result, pitch
                )
            with k.loop(tile.first, tile.first + tile.height) as row:
                line = k.pointer(scores, (row - top) * pitch)
                k.store(factors, row - top, _weigh(k, attention, (*head, row), line, length, extras))

        with k.loop(0, value_panels) as panel, k.loop(first_tile, end_tile) as number:
            tile = replace(tiles.tile(number, scores, lambda row: (row[0] - top) * pitch), schedule=mixing)
            source = packed_values.panel(k, tuple(head), panel)
            tile.multiply(KAxes((length,), (d.dim(1),)), source, staged, value_width)
            for row, columns, value in tile.results(staged, panel, features):
                index = (*head, k.bind(tile.first + row), columns.index)
                group.store(index, value * factors[tile.first + row - top], columns.mask)


def _vectors_for(features: Dim, schedule: Schedule) -> int:
    """The narrowest tile that covers a head in no more panels than the widest."""
    if features.value is None:
        return schedule.vectors
    vectors = d.ceildiv(d.maximum(features, 1), schedule.lanes)
    return int(d.ceildiv(vectors, d.ceildiv(vectors, schedule.vectors)))


def _weigh(
    k: KernelBuilder, attention: Attention, row: Index, line: Buffer, length: Dim, extras: list[Elements]
) -> Expr:
    """Turns a row's products into weights, and returns the factor that they still lack."""
    total = _exponentiate(k, line, length, lambda key: attention.score_at((*row, key), line[key], extras))
    if attention.zeroes_nans:
        with k.branch(is_nan(total)), k.loop(0, length) as key:
            k.store(line, key, 0)
        total = where(is_nan(total), 1, total)
    return where(total > 0, 1 / total, total)


def _exponentiate(k: KernelBuilder, line: Buffer, length: Dim, score: Callable[[Dim], Expr]) -> Expr:
    """Leaves a row's weights in `line`, not yet divided by their total, which it returns."""
    lowest = identity_of("max", DType.f32)
    peaks = k.variable(lowest, _LANES, "peak")
    for lanes in k.vectors(length, _LANES):
        value = k.let(lanes.guard(score(lanes.index), lowest))
        k.store(line, lanes.index, value)
        k.assign(peaks, where(value > peaks.value, value, peaks.value))  # A NaN shows in the total anyway.
    peak, totals = k.let(across("max", peaks)), k.variable(identity_of("add", DType.f32), _LANES, "total")
    for lanes in k.vectors(d.round_up(length, _LANES), _LANES):
        weight = k.let(softmax_weight(line[lanes.index] - peak))
        k.store(line, lanes.index, weight)
        k.assign(totals, totals.value + weight)
    return k.let(across("add", totals))
