"""Converts each row of the left operand to what a micro-kernel reads, where that takes several passes over it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import point, strides_of
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, cost_of, lift, when
from ....compiler.ir.substitution import Substitution
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.loops import VIRTUAL_LANES, axes_of, serially, split_last
from ....compiler.lowering.maps import materialise, offset_in
from ....compiler.lowering.storage import Strided
from ....compiler.lowering.transposing import crossing_axis
from .operands import Factors
from .panels import Panels
from .row_tiles import RowTile
from .schedule import Core

# Is given a way to load the terms of a row, and the words to fill.
RowConverter = Callable[[Callable[[Dim], Expr], Buffer], None]

_CYCLES_PER_ITEM, _CYCLES_PER_ROW = 2048, 40


def convert_rows(k: KernelBuilder, x: Elements, words: Dim, convert: RowConverter) -> Strided:
    """The result has so many `words` in place of the last axis. This is where the prologue runs."""
    index = point(x.shape)
    if crossing_axis(axes_of(index, x.shape), x[index]):
        x = materialise(k, x).elements
    *outer, run = x.shape
    type = replace(x.type, dtype=DType.i32, shape=(*outer, words))
    result = Strided(k.scratch("rows", DType.i32, type.size), type, strides_of(type.shape))
    stored = Strided.narrow_behind(x)

    # An item is a band along the last axis that is not 1.
    along = max((axis for axis, extent in enumerate(outer) if extent != 1), default=None)
    cycles = d.ceildiv(run, VIRTUAL_LANES) * (cost_of(x[index]) + 2) + _CYCLES_PER_ROW
    band = k.bind(d.maximum(_CYCLES_PER_ITEM // cycles, 1), "band")
    length = d.dim(1) if along is None else outer[along]
    grid = [*outer[: along or 0], d.ceildiv(length, band)]
    with k.parallel(d.product(grid), d.minimum(band, length) * cycles) as item:
        *position, which = k.locate(item, grid)
        with k.loop(which * band, d.minimum((which + 1) * band, length)) as number:
            row = (*position, number, *[d.ZERO] * len(outer))[: len(outer)]
            if stored and stored.strides[-1] == 1:
                line = k.pointer(stored.buffer, stored.offset((*row, d.ZERO)))
            else:
                line = _computed_line(k, x, row)
            convert(lambda term: line[term].cast(DType.f32), k.pointer(result.buffer, result.offset((*row, d.ZERO))))
    return result


def rows_read_once(k: KernelBuilder, core: Core, factors: Factors, right: Panels) -> Strided | None:
    """Where they lie, if one group holds every panel. A tile's rows are then best converted on their way."""
    stored = Strided.narrow_behind(factors.padded_with_zeros())
    is_one_group = k.is_in_parallel or (right.count * right.bytes).high <= core.cache_bytes // 4
    return stored if is_one_group and d.product(factors.taps) == 1 and stored and stored.strides[-1] == 1 else None


def convert_tile(tile: RowTile, run: Dim, terms: Dim, words: Dim, convert: RowConverter) -> list[Buffer]:
    """The starts of a private copy of its rows, for which zeros make each `run` up to so many `terms`."""
    k, most = tile.k, len(tile.starts)
    copy = k.private("rows", DType.i32, most * words)
    for number, source in tile.each_row():
        convert(floats_of(source, run, terms), k.pointer(copy, number * words))
    return [k.pointer(copy, d.minimum(number, tile.height - 1) * words) for number in range(most)]


def floats_of(row: Buffer, run: Dim, terms: Dim) -> Callable[[Dim], Expr]:
    if run == terms:
        return lambda term: row[term].cast(DType.f32)
    return lambda term: when(d.less(term, run), row[term].cast(DType.f32), 0)


def _computed_line(k: KernelBuilder, x: Elements, row: Index) -> Buffer:
    line, (term,) = k.private("line", DType.f32, x.shape[-1]), point(x.shape[-1:], "term")
    axes, (address, value) = split_last(axes_of((term,), x.shape[-1:]), [lift(term), x[*row, term]])
    for counters, mask in serially(k, axes, vectorised=True):
        here = Substitution(counters)
        k.store(line, here.dim(offset_in(address)), here.expr(value), mask)
    return line
