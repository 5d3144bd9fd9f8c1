"""The float32 sine and cosine. NVIDIA's and the CPU's both reduce large angles in float64, slow on most GPUs."""

from __future__ import annotations

import math

from ...compiler.ir.arithmetic import equal, fma, round_even, where
from ...compiler.ir.dtypes import DType
from ...compiler.ir.expansions.constants import PI, leading_parts
from ...compiler.ir.scalars import Expr, const, when

# Below this, three float32 parts of π / 2 leave enough bits.
_NEAR = 2**15
# The bits of 2 / π in words of 32, from the 2**31 place down.
_WORDS = [int(2 / PI * 2 ** (32 * number)) % 2**32 for number in range(8)]
# (sin(r) / r - 1) / r² and (cos(r) - 1) / r², in r², for |r| <= π / 4.
_SINE = [(-1) ** (n // 2) / math.factorial(n) for n in (3, 5, 7, 9)]
_COSINE = [(-1) ** (n // 2) / math.factorial(n) for n in (2, 4, 6, 8, 10)]


def sine(x: Expr, phase: int) -> Expr:
    """Of x plus `phase` quarter turns."""
    size = abs(x)
    turns, r = round_even(size * (2 / math.pi)), size
    for part in leading_parts(PI / 2, 24, 3):
        r = fma(turns, -part, r)
    far, is_near = _quarter_turns(size), size < _NEAR
    quadrant = when(is_near, turns.cast(DType.i32), ((far + (1 << 61)) >> 62).cast(DType.i32)) + phase
    r = when(is_near, r, (far << 2).bitcast(DType.i64).cast(DType.f32) * (math.pi / 2**65) + (size - size))

    square = r * r
    odd, even = fma(square * r, _series(square, _SINE), r), fma(square, _series(square, _COSINE), 1)
    value = where(equal(quadrant & 1, 0), odd, even)
    value = where(equal(quadrant & 2, 0), value, -value)
    return value if phase else where(x.bitcast(DType.i32) < 0, -value, value)


def _series(x: Expr, coefficients: list[float]) -> Expr:
    first, *rest = coefficients
    return fma(_series(x, rest), x, first) if rest else const(first, x.dtype)


def _quarter_turns(size: Expr) -> Expr:
    """size * 2 / π modulo 4, with 62 bits after the point. Only 96 bits of 2 / π bear on those, at any exponent."""
    bits = size.bitcast(DType.u32).cast(DType.u64)
    mantissa, first_bit = bits & 0x7FFFFF | 0x800000, (bits >> 23) - 120

    def window(number: int) -> Expr:
        pair = const(0, DType.u64)
        for start in range(5):
            pair = where(equal(first_bit >> 5, start), _WORDS[start + number] << 32 | _WORDS[start + number + 1], pair)
        return pair << (first_bit & 31) >> 32

    return (mantissa * window(0) << 32) + mantissa * window(1) + (mantissa * window(2) >> 32)
