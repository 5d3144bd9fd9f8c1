"""Rounds floats to 16 bits, with a scale for each block of a row or of a column.

A block is scaled by its L2 norm. By Cauchy-Schwarz, no sum of products of two blocks can then overflow.

A block with one infinity keeps only its sign, and has an infinite scale, so that its products are those of float32.
A block with a NaN or several infinities has a scale of NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import clip, equal, fma, maximum, sqrt, where
from ....compiler.ir.dims import Dim, Shape, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import Expr, const
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.totals import across
from .k_axes import KAxes

# A sum of squares between this and its inverse has lost nothing to underflow or overflow.
_LEAST_ORDINARY = 2.0**-80
_SMALLEST_NORMAL = 2.0**-126
_EXPONENT = 0x7F800000
# Adding this leaves the nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
_LANES = 32


@dataclass(frozen=True)
class Int16:
    """Rounding adds up to sqrt(512) to a norm, and (32700 + 23) * (65500 + 23) is under 2**31."""

    dtype: DType = DType.i16
    most_terms: int = 512
    norm: int = 32700
    norm_of_weights: int = 65500
    largest: int = 32767

    def rounded(self, x: Expr, factor: Expr) -> Expr:
        """A word, whose low half has the bits."""
        return fma(x, factor, ROUNDER).bitcast(DType.i32)

    def rounded_weights(self, weights: np.ndarray) -> np.ndarray:
        """Rounded to 0, a weight would turn an infinity into a NaN."""
        whole: np.ndarray = np.rint(weights)
        np.sign(weights, out=whole, where=whole == 0)
        return whole.astype(np.int16)

    def value_of(self, total: Expr) -> Expr:
        return total.cast(DType.f32)


@dataclass(frozen=True)
class Float16(Int16):
    """A word of sums is two float16, which lose digits fast, so blocks are short."""

    dtype: DType = DType.f16
    most_terms: int = 128
    norm: int = 128
    norm_of_weights: int = 256

    def rounded(self, x: Expr, factor: Expr) -> Expr:
        return (x * factor).cast(DType.f16).bitcast(DType.u16).cast(DType.i32)

    def rounded_weights(self, weights: np.ndarray) -> np.ndarray:
        return weights.astype(np.float16)

    def value_of(self, total: Expr) -> Expr:
        low, high = ((total >> shift).cast(DType.u16).bitcast(DType.f16).cast(DType.f32) for shift in (0, 16))
        return low + high


@dataclass(frozen=True)
class Blocks:
    """A run of terms as `count` blocks of so many `words`, with two terms to a word and zeros at the end.

    In a row, each block is followed by its scale.
    """

    count: Dim
    words: Dim
    encoding: Int16

    @staticmethod
    def of(run: Dim, encoding: Int16 = Int16()) -> Blocks:
        count = d.maximum(d.ceildiv(run, encoding.most_terms), 1)
        return Blocks(count, d.clamp(d.ceildiv(run, 2 * count), 1, encoding.most_terms // 2), encoding)

    @property
    def terms(self) -> Dim:
        return 2 * self.count * self.words

    @property
    def row_words(self) -> Dim:
        return self.count * (self.words + 1)

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        outer = KAxes.of((*taps, self.count), (*strides, self.words + 1))
        return KAxes((*outer.extents, self.words), (*outer.strides, dim(1)))


def scale_row(k: KernelBuilder, blocks: Blocks, read: Callable[[Dim], Expr], row: Buffer) -> None:
    """`read` is called for each term twice or more, so it should be a load."""
    with k.loop(0, blocks.count) as number:
        first = k.bind(2 * blocks.words * number)
        block = k.pointer(row, number * (blocks.words + 1))
        _scale_block(k, lambda term: read(first + term), blocks, block)


def _scale_block(k: KernelBuilder, read: Callable[[Dim], Expr], blocks: Blocks, block: Buffer) -> None:
    encoding, terms, halves = blocks.encoding, 2 * blocks.words, k.buffer_at(block.address(), DType.i16)
    squares = _total(k, "add", terms, _LANES, const(0, DType.f32), lambda term, x: fma(read(term), read(term), x))
    for is_ordinary in k.either((squares > _LEAST_ORDINARY) & (squares < 1 / _LEAST_ORDINARY)):
        if is_ordinary:
            norm = k.let(sqrt(squares))
            factor = k.let(encoding.norm / norm)
            for lanes in k.vectors(terms, _LANES):
                k.store(halves, lanes.index, encoding.rounded(read(lanes.index), factor), lanes.mask)
            scale = norm * (1 / encoding.norm)
        else:
            scale = _scale_extremes(k, read, terms, encoding, halves)
        k.store(block, blocks.words, scale.bitcast(DType.i32))


def _scale_extremes(k: KernelBuilder, read: Callable[[Dim], Expr], terms: Dim, encoding: Int16, halves: Buffer) -> Expr:
    """For a block that is zero, tiny, huge or not finite. Returns its scale."""
    width = math.gcd(terms.value or 2, 16)  # With no last vector to mask, this takes little code.
    count = terms // width * width
    peak = _total(k, "max", count, width, const(0, DType.i32), lambda term, x: maximum(magnitude(read(term)), x))
    unit = k.let(_unit(peak))
    inverse = k.let(1 / unit)

    def add_square(term: Dim, total: Expr) -> Expr:
        x = _in_units(read(term), inverse)
        return fma(x, x, total)

    squares = _total(k, "add", count, width, const(0, DType.f32), add_square)
    factor, scale = map(k.let, _factor_and_scale(squares, unit, encoding))
    for lanes in k.vectors(count, width):
        k.store(halves, lanes.index, encoding.rounded(_in_units(read(lanes.index), inverse), factor))
    return scale


def scale_columns(k: KernelBuilder, read: Callable[[Dim], Expr], blocks: Blocks, panel: Buffer, width: int) -> None:
    """`read` gives a whole row of the panel. The scales follow the last block."""
    lane, size = d.lane(width), blocks.count * blocks.words
    with k.loop(0, blocks.count) as number:
        first, end = k.bind(number * blocks.words), k.bind((number + 1) * blocks.words)
        peaks = k.variable(const(0, DType.i32), width, "peak")
        with k.loop(2 * first, 2 * end) as term:
            k.assign(peaks, maximum(magnitude(read(term)), peaks.value))
        unit = k.let(_unit(peaks.value))
        inverse, squares = k.let(1 / unit), k.variable(const(0, DType.f32), width, "squares")
        with k.loop(2 * first, 2 * end) as term:
            x = k.let(_in_units(read(term), inverse))
            k.assign(squares, fma(x, x, squares.value))
        factor, scale = map(k.let, _factor_and_scale(squares.value, unit, blocks.encoding))
        with k.loop(first, end) as word:
            low, high = (blocks.encoding.rounded(_in_units(read(2 * word + half), inverse), factor) for half in (0, 1))
            k.store(panel, word * width + lane, (low & 0xFFFF) | (high << 16))
        k.store(panel, (size + number) * width + lane, scale.bitcast(DType.i32))


def magnitude(x: Expr) -> Expr:
    """An integer that grows with it, and is greatest for a NaN."""
    return x.bitcast(DType.i32) & 0x7FFFFFFF


def _unit(peak: Expr) -> Expr:
    """A power of two near the largest magnitude, whose inverse is normal; or that magnitude, if it is not finite."""
    power = clip((peak & _EXPONENT).bitcast(DType.f32), _SMALLEST_NORMAL, 1 / _SMALLEST_NORMAL)
    return where(peak < _EXPONENT, power, peak.bitcast(DType.f32))


def _in_units(x: Expr, inverse: Expr) -> Expr:
    sign = ((x.bitcast(DType.i32) & -(2**31)) | const(1, DType.f32).bitcast(DType.i32)).bitcast(DType.f32)
    return where(equal(magnitude(x), _EXPONENT), sign, x * inverse)


def _factor_and_scale(squares: Expr, unit: Expr, encoding: Int16) -> tuple[Expr, Expr]:
    norm = sqrt(squares)
    has_infinities = equal(unit, math.inf) & (squares > 1)
    return where(norm > 0, encoding.norm / norm, 0), where(has_infinities, math.nan, norm * (1 / encoding.norm) * unit)


def _total(
    k: KernelBuilder, combiner: str, terms: Dim, width: int, start: Expr, include: Callable[[Dim, Expr], Expr]
) -> Expr:
    totals = k.variable(start, width, "total")
    for lanes in k.vectors(terms, width):
        k.assign(totals, lanes.guard(include(lanes.index, totals.value), totals.value))
    return k.let(across(combiner, totals))


def scaled_panel(panel: np.ndarray, encoding: Int16) -> np.ndarray:
    """The same at compile time: from floats [*taps, run, NR] to the words of every block, and then their scales."""
    *_, run, width = panel.shape
    blocks = Blocks.of(dim(run), encoding)
    x = np.zeros((panel.size // (run * width), int(blocks.terms), width), np.float32)
    x[:, :run] = panel.reshape(-1, run, width)
    x = x.reshape(-1, 2 * int(blocks.words), width)
    with np.errstate(all="ignore"):
        peak = np.maximum(x.max(1, keepdims=True), -x.min(1, keepdims=True))
        is_finite = np.isfinite(peak)
        if not is_finite.all():
            x = np.where(is_finite, x, np.sign(x) * np.isinf(x))
        unit = np.maximum(peak, _SMALLEST_NORMAL * encoding.largest)  # So that the scale is normal.
        x /= np.where(is_finite, unit, 1)
        squares = np.square(x).sum(1, keepdims=True)
        factor = np.minimum(encoding.norm_of_weights / np.sqrt(squares), encoding.largest)
        scale = unit / factor
        scale[~is_finite & ~(squares <= 1)] = np.nan
        x *= factor
        pairs = encoding.rounded_weights(x).view(np.uint16).reshape(-1, 2, width)
    words = pairs[:, 1].astype(np.uint32) << 16 | pairs[:, 0]
    return np.concatenate([words, scale.reshape(-1, width).view(np.uint32)]).view(np.int32)
