"""The fast Fourier transform along the last axis, for any length."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import cos, sin
from ...ir.builder import check
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.scalars import Expr, lift
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from .padding import pad

_LANES = 8
_MAX_STAGES = 32
_EXPONENT_BITS = 0x7FF << 52


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value

    def map(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imaginary))

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, e = self.real, self.imaginary, other.real, other.imaginary
        return Complex(a * c - b * e, a * e + b * c)

    @property
    def swapped(self) -> Complex:
        """A transform between two swaps is the inverse one, times the length."""
        return Complex(self.imaginary, self.real)


def fitted(x: Value, axis: int, extent: Dim) -> Value:
    """Cut short, or padded with zeros."""
    nothing = d.shape_of([0] * x.rank)
    return t.refine(pad(x, nothing, replaced(nothing, axis, extent - x.shape[axis])), replaced(x.shape, axis, extent))


def _phases(length: Dim, half_turns: Callable[[Dim], Expr], dtype: DType) -> Complex:
    angles = t.generate(DType.f64, [length], lambda index: half_turns(index[0]) * math.pi)
    return Complex(cos(angles), sin(angles)).map(lambda part: t.cast(part, dtype))


def _radix_two(x: Complex) -> Complex:
    """Stockham's form, which goes back and forth between two buffers and needs no reordering."""
    *leading, length = x.real.shape
    half = length // 2

    def twiddle(position: Dim) -> Expr:
        # The factors of the stage that joins transforms of `span` points start at `span`.
        place = lift(d.maximum(position, 1), DType.f64)
        return 1 - place / (place.bitcast(DType.i64) & _EXPONENT_BITS).bitcast(DType.f64)

    def fft(k: KernelBuilder, real: Buffer, imaginary: Buffer, cosine: Buffer, sine: Buffer, *results: Buffer) -> None:
        with k.parallel(d.product(leading), length * 12) as row:
            work, side, points = k.private("work", real.dtype, 4 * length), k.variable(0), k.variable(1)
            for lanes in k.vectors(length, _LANES):
                for part, source in enumerate((real, imaginary)):
                    k.store(work, part * length + lanes.index, source[row * length + lanes.index], lanes.mask)
            with k.repeat(_MAX_STAGES):
                k.break_if(points.value >= length)
                span, now = k.bind(points.value.cast(DType.u32)), k.bind(side.value)
                old, new = k.pointer(work, now * 2 * length), k.pointer(work, (1 - now) * 2 * length)
                for is_wide in k.either(d.at_most(_LANES, span)):
                    width = _LANES if is_wide else 1
                    with k.loop(0, half, width) as first:
                        place = k.bind(lift(first) & (span - 1))
                        i, j = first + d.lane(width), 2 * first - place + d.lane(width)
                        c, s = (k.let(table[span + place + d.lane(width)]) for table in (cosine, sine))
                        a, b = k.let(old[half + i]), k.let(old[length + half + i])
                        for start, turned in ((0, k.let(a * c - b * s)), (length, k.let(a * s + b * c))):
                            kept = k.let(old[start + i])
                            k.store(new, start + j, kept + turned)
                            k.store(new, start + j + span, kept - turned)
                k.assign(side, 1 - now)
                k.assign(points, 2 * span)
            last = k.pointer(work, k.bind(side.value) * 2 * length)
            for lanes in k.vectors(length, _LANES):
                for part, result in enumerate(results):
                    k.store(result, row * length + lanes.index, last[part * length + lanes.index], lanes.mask)

    factors = _phases(length, twiddle, x.real.dtype)
    return Complex(*routine(fft, [x.real, x.imaginary, factors.real, factors.imaginary], [x.real.tensor] * 2))


def _by_convolution(x: Complex) -> Complex:
    """Bluestein's algorithm. It takes float64, since it would lose more bits than a direct transform."""
    axis, length = x.real.rank - 1, x.real.shape[-1]
    size = 1 + d.total(d.less(1 << bit, 2 * length - 1) * (1 << bit) for bit in range(_MAX_STAGES - 1))
    size = size if size.value else t.extent_from(t.scalar(size, DType.i64), "points")

    def chirp(position: Dim) -> Expr:
        return lift(position * position % (2 * length), DType.f64) / length

    turns = _phases(length, lambda position: -chirp(position), DType.f64)
    response = _radix_two(_phases(size, lambda position: chirp(d.minimum(position, size - position)), DType.f64))
    signal = (x.map(lambda part: t.cast(part, DType.f64)) * turns).map(lambda part: fitted(part, axis, size))
    convolved = _radix_two((_radix_two(signal) * response).swapped).swapped
    result = convolved.map(lambda part: t.narrow(part, axis, 0, length) / size) * turns
    return result.map(lambda part: t.cast(part, x.real.dtype))


def is_power_of_two(length: Dim) -> bool:
    return length.value is not None and length.value.bit_count() == 1


def fft(x: Complex) -> Complex:
    length = x.real.shape[-1]
    check(d.less(length, 1 << (_MAX_STAGES - 2)), "a transform of {} points is too long", length)
    return _radix_two(x) if is_power_of_two(length) else _by_convolution(x)
