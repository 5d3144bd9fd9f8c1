"""Products with quantized constants in integers: the floats are quantized too, in the same blocks.

They get 16 bits at high precision, and 8 at medium, whichever instruction then multiplies them. A block of a row is
its words, its scale, and the sum of its terms, which takes away the weights' zero point. A block with a NaN or an
infinity has a scale of NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import add

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import fma, maximum
from ....compiler.ir.dims import Dim, Index, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, const, lift, pick
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.totals import across
from ....runtime.precision import Precision
from .fields import Fields, whole_number
from .k_axes import KAxes
from .microkernel import Lookahead, MicroKernel
from .operands import Factors, Operands, PanelProduct, zero_extended
from .panels import COLUMN, STEP, Panel, Panels
from .row_tiles import RowTile, Scaling
from .rows import convert_rows
from .scaled import fast_encoding
from .scaling import ROUNDER, magnitude
from .schedule import Core

# A block has whole vectors, and 256 products of 16 bits by 8 still fit a sum.
_LANES, _MOST_TERMS = 16, 256
_LARGEST = {Precision.HIGH: 32767, Precision.MEDIUM: 127}
# Where a column has one scale. Outliers among the activations spoil only their own block.
_TERMS = {Precision.HIGH: 128, Precision.MEDIUM: 32}
# The least peak of a block: its inverse is finite, and its scale is normal.
_LEAST_PEAK = 2.0**-110


def as_blockwise(bindings: Bindings, core: Core, factors: Factors) -> Operands | None:
    precision = factors.precision
    if precision is Precision.HIGHEST or (fields := Fields.of(bindings, factors.right)) is None:
        return None
    terms = _TERMS[precision] if fields.is_one_block else math.gcd(fields.block, _MOST_TERMS)
    microkernel = _microkernel(core, precision, fields.bits, terms)
    if microkernel is None or terms % _LANES:
        return None

    schedule = replace(core.schedule(microkernel, factors.columns), kc=terms // microkernel.kr)
    schedule = schedule.for_one_row(factors.columns)
    width, blocks = schedule.nr, d.ceildiv(factors.run, terms)
    steps_per_word = fields.per_word // microkernel.kr
    is_signed = microkernel.b is DType.i8 and fields.bits == 8
    count = blocks * terms // fields.per_word
    words = fields.words(width, count, is_signed, DType.i32)
    element = words[STEP // steps_per_word * width + COLUMN]
    if steps_per_word > 1:
        mask = sum((2**fields.bits - 1) << shift for shift in range(0, 32, microkernel.b.bits))
        element = (element >> lift(STEP % steps_per_word * fields.bits, DType.i32)) & mask
    right = Panels(element, {words: count * width}, d.ceildiv(factors.columns, width), (), (), steps_per_word)

    zero_points = fields.zero_points(width, is_signed)
    layout = _Layout(
        microkernel.a, blocks, terms, steps_per_word, _LARGEST[precision], whole_number(zero_points.element)
    )
    rows = zero_extended(factors.left, len(factors.left.shape) - 1, terms)
    left = convert_rows(bindings.k, rows, blocks * layout.pitch, functools.partial(layout.quantize, bindings.k))
    return _Blockwise(schedule, left, right, layout, fields.scales(width), zero_points)


def _microkernel(core: Core, precision: Precision, bits: int, terms: int) -> MicroKernel | None:
    if precision is Precision.HIGH:
        return core.microkernel(DType.i16) if fast_encoding(core, precision) else None
    of_bytes = (x for x in core.microkernels if x.a is DType.i8 and x.kr == 4)
    return next((x for x in of_bytes if bits <= x.exact_bits and terms <= x.exact_terms), core.microkernel(DType.i16))


@dataclass(frozen=True)
class _Layout:
    """Of a row. A word of weights serves several steps by shifting, so a step's terms are that far apart.

    Where the weights have one `zero_point`, a block's sum is already multiplied by it.
    """

    dtype: DType
    blocks: Dim
    terms: int
    steps_per_word: int
    largest: int
    zero_point: int | None

    @property
    def words(self) -> int:
        return self.terms * self.dtype.bytes // 4

    @property
    def pitch(self) -> int:
        return self.words + 2

    def quantize(self, k: KernelBuilder, read: Callable[[Dim], Expr], row: Buffer) -> None:
        lane, kr = d.lane(_LANES), 4 // self.dtype.bytes
        order = np.arange(_LANES).reshape(-1, kr, self.steps_per_word).transpose(0, 2, 1).ravel().tolist()
        with k.loop(0, self.blocks) as number:
            block = k.pointer(row, number * self.pitch)
            narrow = k.buffer_at(block.address(), self.dtype)
            vectors = [k.let(read(number * self.terms + start + lane)) for start in range(0, self.terms, _LANES)]
            peaks = k.variable(functools.reduce(maximum, map(magnitude, vectors)), _LANES)
            peak = k.let(maximum(across("max", peaks), magnitude(const(_LEAST_PEAK, DType.f32))).bitcast(DType.f32))
            factor, rounder = k.let(self.largest / peak), const(ROUNDER, DType.f32)
            wholes = [k.let(fma(x, factor, rounder).bitcast(DType.i32) - rounder.bitcast(DType.i32)) for x in vectors]
            for position, whole in enumerate(wholes):
                k.store(narrow, position * _LANES + lane, pick(order, whole))
            scale = peak * (1 / self.largest) + (peak - peak)
            k.store(block, self.words, scale.bitcast(DType.i32))
            if self.zero_point != 0:
                total = across("add", k.variable(functools.reduce(add, wholes), _LANES))
                excess = total * self.zero_point if self.zero_point else total.cast(DType.f32).bitcast(DType.i32)
                k.store(block, self.words + 1, excess)


@dataclass(frozen=True)
class _Blockwise(Operands):
    layout: _Layout
    scales: Panels
    zero_points: Panels

    @property
    def result(self) -> DType:
        return DType.f32

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        return KAxes((self.layout.blocks, dim(self.layout.words)), d.shape_of([self.layout.pitch, 1]))

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        k, zero = tile.k, self.layout.zero_point

        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            scales, zero_points = self.scales.reader(k, number), self.zero_points.reader(k, number)

            def scaling(block: KAxes, columns: Dim) -> Scaling:
                term, end = block.ordinal * self.layout.terms, block.first.offset + self.layout.words
                scale, zeros = k.let(scales(term, columns)), k.let(zero_points(term, columns))

                def scaled(row: Buffer, total: Expr) -> tuple[Expr, Expr]:
                    if zero is None:
                        centred = fma(-zeros, row[end + 1].bitcast(DType.f32), total.cast(DType.f32))
                    else:
                        centred = (total - row[end + 1] if zero else total).cast(DType.f32)
                    return centred * scale, row[end].bitcast(DType.f32)

                return scaled

            tile.multiply(k_axes, panel, staged, self.schedule.nr, ahead, scaling)

        return multiply
