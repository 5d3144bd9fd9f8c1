"""Writes a tensor whose vectors cannot simply follow its last axis: that is short, or it is read along another."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.scalars import Expr, cost_of, pick
from ..ir.substitution import Substitution
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from .loops import VIRTUAL_LANES, Assignment, Axis, each_vector, reading_axis, width_for

_SIDE = VIRTUAL_LANES
_SQUARES_PER_ITEM = 16
_CYCLES_OF_TURNING = 100
_SCALARS_PER_RUN = 64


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
    """For an axis that turns out to be short. Its strides are unknown, so vectors would be taken apart anyway."""
    *outer, long = job.without(short)
    count = d.ceildiv(long.extent, _SCALARS_PER_RUN)
    runs = Axis(d.counter(f"{long.counter}_runs", count), count)
    cost = short.extent * d.minimum(long.extent, _SCALARS_PER_RUN) * (cost_of(job.value) + 1)
    for counters, mask in each_vector(k, [*outer, runs], cost, width=1):
        first = counters[runs.counter] * _SCALARS_PER_RUN
        with k.loop(0, short.extent) as i, k.loop(first, d.minimum(first + _SCALARS_PER_RUN, long.extent)) as j:
            job.store(k, counters | {short.counter: i, long.counter: j}, mask)


def write_by_squares(k: KernelBuilder, job: Assignment, rows: Axis) -> None:
    """Reads vectors along `rows`, turns squares of them in registers, and stores vectors along the last axis."""
    buffer, offset, value = job.buffer, job.offset, job.value
    *outer, columns = job.without(rows)
    lane, squares = d.lane(_SIDE), d.ceildiv(columns.extent, _SIDE)
    grid = [*(axis.extent for axis in outer), d.ceildiv(squares, _SQUARES_PER_ITEM), d.ceildiv(rows.extent, _SIDE)]
    cycles = d.minimum(squares, _SQUARES_PER_ITEM) * (_SIDE * cost_of(value) + _CYCLES_OF_TURNING)
    with k.parallel(d.product(grid), cycles) as item:
        *position, stretch, band = k.locate(item, grid)
        counters = {axis.counter: i for axis, i in zip(outer, position, strict=True)}
        square = k.local("square", value.dtype, _SIDE * _SIDE)
        with k.loop(stretch * _SQUARES_PER_ITEM, d.minimum((stretch + 1) * _SQUARES_PER_ITEM, squares)) as which:
            for lanes in k.vectors(rows.extent, _SIDE, band, 1):
                with k.loop(which * _SIDE, d.minimum((which + 1) * _SIDE, columns.extent)) as column:
                    here = Substitution(counters | {rows.counter: lanes.index, columns.counter: column})
                    k.store(square, (column - which * _SIDE) * _SIDE + lane, lanes.guard(here.expr(value), 0))
            _turn(k, square)
            for lanes in k.vectors(columns.extent, _SIDE, which, 1):
                with k.loop(band * _SIDE, d.minimum((band + 1) * _SIDE, rows.extent)) as row:
                    here = Substitution(counters | {rows.counter: row, columns.counter: lanes.index})
                    k.store(buffer, here.dim(offset), square[(row - band * _SIDE) * _SIDE + lane], lanes.mask)


def _turn(k: KernelBuilder, square: Buffer) -> None:
    lines = [k.let(square[row * _SIDE + d.lane(_SIDE)]) for row in range(_SIDE)]
    for row, line in enumerate(turned(k, lines)):
        k.store(square, row * _SIDE + d.lane(_SIDE), line)


def turned(k: KernelBuilder, lines: list[Expr]) -> list[Expr]:
    """Transposes a square. Each riffle of the two halves moves one bit of the row's number into the column's."""
    side, half = len(lines), len(lines) // 2
    riffles = [[which * side + first + n for n in range(half) for which in (0, 1)] for first in (0, half)]
    for _ in range(half.bit_length()):
        lines = [k.let(pick(order, a, b)) for a, b in zip(lines[:half], lines[half:], strict=True) for order in riffles]
    return lines
