"""Converts each row of the left operand to what a micro-kernel reads, where that takes several passes over it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import point, strides_of
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, cost_of, lift
from ....compiler.ir.substitution import Substitution
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.loops import VIRTUAL_LANES, axes_of, serially, split_last
from ....compiler.lowering.maps import materialise, offset_in
from ....compiler.lowering.storage import Strided
from ....compiler.lowering.transposing import crossing_axis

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


def _computed_line(k: KernelBuilder, x: Elements, row: Index) -> Buffer:
    line, (term,) = k.private("line", DType.f32, x.shape[-1]), point(x.shape[-1:], "term")
    axes, (address, value) = split_last(axes_of((term,), x.shape[-1:]), [lift(term), x[*row, term]])
    for counters, mask in serially(k, axes, vectorised=True):
        here = Substitution(counters)
        k.store(line, here.dim(offset_in(address)), here.expr(value), mask)
    return line
