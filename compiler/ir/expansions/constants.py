"""Constants to more bits than a float holds, for reducing arguments."""

from __future__ import annotations

from fractions import Fraction

_ONE = 1 << 1280


def _arctangent(inverse: int, sign: int) -> Fraction:
    """Of 1 / inverse: the circular one for a sign of -1, and the hyperbolic one for 1."""
    terms = (sign**n * (_ONE // inverse ** (2 * n + 1)) // (2 * n + 1) for n in range(_ONE.bit_length() // 3))
    return Fraction(sum(terms), _ONE)


PI = 16 * _arctangent(5, -1) - 4 * _arctangent(239, -1)
LN2 = 2 * _arctangent(3, 1)


def leading_parts(value: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to a positive `value`. All but the last have at most `bits` bits."""
    unit = Fraction(2) ** (value.numerator.bit_length() - value.denominator.bit_length() + 1)
    parts = []
    for _ in range(count - 1):
        unit /= 2**bits
        parts.append(float(value // unit * unit))
        value %= unit
    return [*parts, float(value)]


def fraction_digits(value: Fraction, bits: int, count: int) -> list[int]:
    """The first digits after the point, in base 2**bits."""
    return [int(value * 2 ** (bits * place)) % 2**bits for place in range(1, count + 1)]
