"""Writes a tensor whose vectors cannot simply follow its last axis: that is short, or it is read along another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.scalars import Expr, cost_of, find, pick
from ..ir.substitution import Substitution
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .loops import VIRTUAL_LANES, Assignment, Axis, each_vector, reading_axis, width_for

_SIDE = VIRTUAL_LANES
_SQUARES_PER_TILE, _SQUARES_PER_SIDE = 16, 4
_BLOCK_BYTES = 16
_CYCLES_OF_TURNING = 100
_SCALARS_PER_RUN, _SCALARS_AT_ONCE = 256, 4


def crossing_axis(axes: Sequence[Axis], value: Expr) -> Axis | None:
    """The one along which `value` reads, unless that is the last."""
    read = reading_axis(axes, value)
    return None if read is None or read == axes[-1] else read


def write_across(k: KernelBuilder, job: Assignment, short: Axis) -> None:
    """Vectors cross a short axis of a fixed length. Where that is the last, they are interleaved in registers."""
    axes, count = job.without(short), short.extent
    width = width_for(axes[-1].extent)
    is_dense = job.offset.slope(short.counter.symbol) == 1 and job.offset.slope(axes[-1].counter.symbol) == count
    for counters, mask in each_vector(k, axes, count * (cost_of(job.value) + 4)):
        if not (is_dense and mask == 1 and count.value and counters[axes[-1].counter].width > 1):
            with k.loop(0, count) as position:
                job.store(k, counters | {short.counter: position}, mask)
            continue
        lines = k.local("lines", job.value.dtype, count.value * width)
        with k.loop(0, count) as position:
            value = Substitution(counters | {short.counter: position}).expr(job.value)
            k.store(lines, position * width + d.lane(width), value)
        first = Substitution(counters | {short.counter: 0}).dim(job.offset) - d.lane(width) * count
        _store_interleaved(k, job.buffer, first, lines, count.value, width)


def _store_interleaved(k: KernelBuilder, buffer: Buffer, first: Dim, lines: Buffer, count: int, width: int) -> None:
    vectors = [k.let(lines[line * width + d.lane(width)]) for line in range(count)]
    for start in range(0, count * width, width):
        sources = [divmod(start + lane, count) for lane in range(width)]
        value = vectors[0]
        for number, vector in enumerate(vectors):
            order = [width + place if line == number else lane for lane, (place, line) in enumerate(sources)]
            value = pick(order, value, vector)
        k.store(buffer, first + start + d.lane(width), value)


def write_scalars_across(k: KernelBuilder, job: Assignment, short: Axis) -> None:
    """For an axis that turns out to be short. Its strides are unknown, so vectors do little but unroll the loop."""
    *outer, long = job.without(short)
    count = d.ceildiv(long.extent, _SCALARS_PER_RUN)
    runs = Axis(d.counter(f"{long.counter}_runs", count), count)
    cost = short.extent * d.minimum(long.extent, _SCALARS_PER_RUN) * (cost_of(job.value) + 1)
    for counters, mask in each_vector(k, [*outer, runs], cost, width=1):
        first = counters[runs.counter] * _SCALARS_PER_RUN
        end = k.bind(d.minimum(first + _SCALARS_PER_RUN, long.extent))
        rest = k.bind(end - (end - first) % _SCALARS_AT_ONCE)
        with k.loop(0, short.extent) as i:
            with k.loop(first, rest, _SCALARS_AT_ONCE) as j:
                job.store(k, counters | {short.counter: i, long.counter: j + d.lane(_SCALARS_AT_ONCE)}, mask)
            with k.loop(rest, end) as j:
                job.store(k, counters | {short.counter: i, long.counter: j}, mask)


def write_by_squares(k: KernelBuilder, job: Assignment, rows: Axis) -> None:
    """Reads vectors along `rows`, turns squares of them in registers, and stores vectors along the last axis.

    A tile of squares waits in the first cache, so that memory is read and written in runs, one after the other.
    """
    *outer, columns = job.without(rows)
    lane, down, across = d.lane(_SIDE), d.ceildiv(rows.extent, _SIDE), d.ceildiv(columns.extent, _SIDE)
    tall = k.bind(d.clamp(down, 1, _SQUARES_PER_TILE // d.clamp(across, 1, _SQUARES_PER_SIDE)), "tall")
    wide = k.bind(d.clamp(across, 1, d.maximum(_SQUARES_PER_TILE // tall, 1)), "wide")
    grid = [*(axis.extent for axis in outer), d.ceildiv(across, wide), d.ceildiv(down, tall)]
    # From one item to the next.
    moves_down = d.less(tall, down)
    moves = {rows: k.bind(moves_down * tall * _SIDE), columns: k.bind((1 - moves_down) * wide * _SIDE)}
    with k.parallel(d.product(grid), tall * wide * (_SIDE * cost_of(job.value) + _CYCLES_OF_TURNING)) as item:
        *position, stretch, band = k.locate(item, grid)
        counters = {axis.counter: i for axis, i in zip(outer, position, strict=True)}
        tile = k.private("tile", job.value.dtype, tall * wide * _SIDE * _SIDE)
        top, left = k.bind(band * tall), k.bind(stretch * wide)

        def line(row: Dim, column: Dim, number: Dim) -> Dim:
            return (((row // _SIDE - top) * wide + column // _SIDE - left) * _SIDE + number % _SIDE) * _SIDE + lane

        with k.loop(left * _SIDE, d.minimum((left + wide) * _SIDE, columns.extent)) as column:
            for lanes in k.vectors(rows.extent, _SIDE, top, tall):
                first = Substitution(counters | {rows.counter: lanes.index - lane, columns.counter: column})
                for load in find("load", job.value):
                    _prefetch_next(k, load.attr, load.dims[0], first, moves)
                value = Substitution(counters | {rows.counter: lanes.index, columns.counter: column}).expr(job.value)
                k.store(tile, line(lanes.index, column, column), lanes.guard(value, 0))
        with k.nest([d.minimum(tall, down - top), d.minimum(wide, across - left)]) as (i, j):
            _turn(k, k.pointer(tile, (i * wide + j) * _SIDE * _SIDE))
        with k.loop(top * _SIDE, d.minimum((top + tall) * _SIDE, rows.extent)) as row:
            for lanes in k.vectors(columns.extent, _SIDE, left, wide):
                first = Substitution(counters | {rows.counter: row, columns.counter: lanes.index - lane})
                _prefetch_next(k, job.buffer, job.offset, first, moves)
                offset = Substitution(counters | {rows.counter: row, columns.counter: lanes.index}).dim(job.offset)
                k.store(job.buffer, offset, tile[line(row, lanes.index, row)], lanes.mask)


def _prefetch_next(k: KernelBuilder, buffer: Buffer, offset: Dim, here: Substitution, moves: dict[Axis, Dim]) -> None:
    """The same place in the next tile. Its runs are too many for the CPU to follow."""
    slopes = [offset.slope(axis.counter.symbol) for axis in moves]
    steps = [
        slope * move for slope, move in zip(slopes, moves.values(), strict=True) if slope is not None and slope != 0
    ]
    if len(steps) == len(moves) and not find("load", offset):
        k.prefetch(buffer, here.dim(offset + d.total(steps)))


def _turn(k: KernelBuilder, square: Buffer) -> None:
    lines = [k.let(square[row * _SIDE + d.lane(_SIDE)]) for row in range(_SIDE)]
    for row, line in enumerate(turned(k, lines)):
        k.store(square, row * _SIDE + d.lane(_SIDE), line)


def turned(k: KernelBuilder, lines: list[Expr]) -> list[Expr]:
    """Transposes a square: first within its blocks, and then the blocks, since shuffles across them are dear."""
    side = len(lines)
    block = min(_BLOCK_BYTES // lines[0].dtype.bytes, side)
    result = []
    for top in range(0, side, block):
        result += _riffled(k, lines[top : top + block], 1)
    for row in range(block):
        result[row::block] = _riffled(k, result[row::block], block)
    return result


def _riffled(k: KernelBuilder, lines: list[Expr], unit: int) -> list[Expr]:
    """Transposes the squares that lie side by side in the lines, whose elements are `unit` lanes each.

    Each riffle of the two halves moves one bit of the row's number into the column's.
    """
    width, span, half = lines[0].width, len(lines) * unit, len(lines) // 2

    def riffle(first: int) -> list[int]:
        places = itertools.product(range(0, width, span), range(first, first + half), (0, width), range(unit))
        return [square + element * unit + operand + lane for square, element, operand, lane in places]

    orders = riffle(0), riffle(half)
    for _ in range(half.bit_length()):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [k.let(pick(order, *pair)) for pair in pairs for order in orders]
    return lines
