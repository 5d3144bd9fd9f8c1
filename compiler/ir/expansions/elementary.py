"""The elementary functions, in plain arithmetic: they vectorise, and give the same bits on every CPU.

Each reduces its argument to a short interval, and evaluates a polynomial there. The float32 ones are
minimax fits; the float64 ones are Taylor series, long enough that their remainder is below the last bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ..arithmetic import clip, equal, floor, fma, is_nan, maximum, minimum, round_even, where
from ..dtypes import DType
from ..scalars import Expr, const, when
from .constants import LN2, PI, fraction_digits, leading_parts


@dataclass(frozen=True)
class _Format:
    """`expm1_tail` is (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2; `atanh_tail` is (atanh(s) / s - 1) / s² in s²."""

    integer: DType
    mantissa_bits: int
    bias: int
    expm1_tail: Sequence[float]
    atanh_tail: Sequence[float]

    @property
    def ln2(self) -> list[float]:
        """The first part is short enough that its product with any exponent is exact."""
        return leading_parts(LN2, self.mantissa_bits - self.bias.bit_length() - 1, 2)


_FORMATS = {
    DType.f32: _Format(
        DType.i32,
        23,
        127,
        [0.5, 0.16666543, 0.04166628, 0.008366602, 0.0013946481],
        [1 / n for n in range(3, 11, 2)],
    ),
    DType.f64: _Format(
        DType.i64,
        52,
        1023,
        [1 / math.factorial(n) for n in range(2, 14)],
        [1 / n for n in range(3, 25, 2)],
    ),
}


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients come in rising order."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _bits(x: Expr) -> Expr:
    return x.bitcast(_FORMATS[x.dtype].integer)


def _with_sign_of(sign: Expr, magnitude: Expr) -> Expr:
    return (_bits(magnitude) | (_bits(sign) & _bits(const(-0.0, sign.dtype)))).bitcast(sign.dtype)


def _power_of_two(exponent: Expr, dtype: DType) -> Expr:
    format = _FORMATS[dtype]
    return ((exponent + format.bias) << format.mantissa_bits).bitcast(dtype)


def _nearest(x: Expr, scale: float) -> tuple[Expr, Expr]:
    """The integer nearest to x * scale, as a float and as an integer. Adding a large number rounds it."""
    large = const(1.5 * 2 ** _FORMATS[x.dtype].mantissa_bits, x.dtype)
    shifted = fma(x, scale, large)
    return shifted - large, _bits(shifted) - _bits(large)


# Exponentials


def _excess(x: Expr, n: Expr, correction: Expr | None = None) -> Expr:
    """The m for which exp(x + correction) is 2**n * (1 + m)."""
    format = _FORMATS[x.dtype]
    high, low = format.ln2
    r = fma(n, -high, x)
    r = fma(n, -low, r) if correction is None else r + fma(n, -low, correction)
    return fma(r * r, _polynomial(r, format.expm1_tail), r)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """k and m, such that exp(x) is 2**k * (1 + m)."""
    n, k = _nearest(x, 1 / math.log(2))
    return k, _excess(x, n)


def exp(x: Expr, correction: Expr | None = None) -> Expr:
    return _exp(minimum(x, (_FORMATS[x.dtype].bias + 2) * math.log(2)), x < 0, correction)


def exp_up_to_one(x: Expr) -> Expr:
    """The same bits as `exp`, for an x that is never positive."""
    return _exp(x, const(True, DType.bool))


def _exp(x: Expr, is_small: Expr, correction: Expr | None = None) -> Expr:
    """The power of two comes in two factors, which reach the subnormals and infinity.

    The first is exactly 0 at the lower limit, which spares masked scores an underflow. That would be slow.
    """
    format = _FORMATS[x.dtype]
    detour = format.mantissa_bits + 3
    bounded = maximum(x, -(format.bias + detour) * math.log(2))
    # Adding a large number rounds, and leaves the exponent of the first factor in the low bits.
    large = 1.5 * 2**format.mantissa_bits + format.bias
    addend = where(is_small, const(large + detour, x.dtype), large - detour)
    shifted = fma(bounded, 1 / math.log(2), addend)
    first = (_bits(shifted) << format.mantissa_bits).bitcast(x.dtype)
    second = where(is_small, const(2.0**-detour, x.dtype), 2.0**detour)
    return fma(_excess(bounded, shifted - addend, correction), first, first) * second


def expm1(x: Expr) -> Expr:
    k, m = _split_exp(clip(x, -40, (_FORMATS[x.dtype].bias + 1.25) * math.log(2)))
    half = _power_of_two(k - 1, x.dtype)
    return where(abs(x) < 2**-60, x, fma(m, half, half - 0.5) * 2)


def tanh(x: Expr) -> Expr:
    k, m = _split_exp(minimum(abs(x), 20) * 2)
    scale = _power_of_two(k, x.dtype)
    grown = fma(m, scale, scale - 1)
    return _with_sign_of(x, grown / (grown + 2))


_ERF_NEAR = [0.12837915, -0.37612557, 0.112825245, -0.026793955, 0.005035872, -0.0006222423]  # erf(x) / x - 1, in x²
_LOG2_ERFC = [-0.00020805367, -1.6272004, -0.918738, -0.15040123, 0.032289, -0.0044463794, 0.0002883966]
EXP2 = [1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727]


def erf(x: Expr) -> Expr:
    if x.dtype is DType.f64:
        return _erf_by_series(x)
    exponent = _polynomial(minimum(abs(x), 4), _LOG2_ERFC)
    n, k = _nearest(exponent, 1)
    far = fma(-_polynomial(exponent - n, EXP2), _power_of_two(k, x.dtype), 1)
    return where(abs(x) < 0.875, fma(x, _polynomial(x * x, _ERF_NEAR), x), _with_sign_of(x, far))


def _erf_by_series(x: Expr) -> Expr:
    """Near 0 a series with no cancellation; beyond, the continued fraction of erfc."""
    size = minimum(abs(x), 6)
    bell = exp(-size * size) * (1 / math.sqrt(math.pi))
    near = _polynomial(size * size, [2 ** (n + 1) / math.prod(range(1, 2 * n + 2, 2)) for n in range(36)]) * size * bell
    fraction = size
    for n in range(48, 0, -1):
        fraction = size + n / 2 / fraction
    return _with_sign_of(x, when(size < 2.25, near, 1 - bell / fraction))


# Logarithms


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """e and f, such that a positive x is 2**e * (1 + f), with 1 + f between √½ and √2."""
    format = _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - format.bias)
    bits = _bits(where(is_subnormal, x * 2.0**format.mantissa_bits, x))
    e = (bits - _bits(const(math.sqrt(0.5), x.dtype))) >> format.mantissa_bits
    exponent = e.cast(DType.i32).cast(x.dtype) - where(is_subnormal, const(format.mantissa_bits, x.dtype), 0)
    return exponent, (bits - (e << format.mantissa_bits)).bitcast(x.dtype) - 1


def _log_at_ends(x: Expr, ordinary: Expr) -> Expr:
    return where(x > 0, where(x < math.inf, ordinary, x), where(equal(x, 0), const(-math.inf, x.dtype), math.nan))


def log(x: Expr) -> Expr:
    format, (e, f) = _FORMATS[x.dtype], _split_log(x)
    (high, low), s = format.ln2, f / (f + 2)
    # log(1 + f) is 2 atanh(s), and 2 s is f - s f, whose larger term is exact.
    small = s * fma(s * s * 2, _polynomial(s * s, format.atanh_tail), -f)
    return _log_at_ends(x, fma(e, high, f + fma(e, low, small)))


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return where(equal(rounded, 1), x, _log_at_ends(rounded, log(rounded) + lost))


def _sum_exactly(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The sum, and what its rounding lost."""
    b_kept = a + b - a
    return a + b, (a - (a + b - b_kept)) + (b - b_kept)


def _product_exactly(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    return a * b, fma(a, b, -(a * b))


def _positive_power(x: Expr, y: Expr) -> Expr:
    """exp(y log x), with more bits of the logarithm than the type has, since exp magnifies its error."""
    if x.dtype is DType.f32:
        return exp(y.cast(DType.f64) * log(x.cast(DType.f64))).cast(DType.f32)
    format, (e, f) = _FORMATS[x.dtype], _split_log(x)
    (high, low), s = format.ln2, f / (f + 2)
    s_lost = fma(-s, f, fma(s, -2, f)) / (f + 2)
    # The series is 2 s + 2 s³ / 3 + ..., and the roundings of its first two terms matter.
    square, square_lost = _product_exactly(s, s)
    cube, cube_lost = _product_exactly(square, s)
    second, second_lost = _product_exactly(cube, 2 / 3)
    second_lost += fma(fma(square_lost, s, cube_lost), 2 / 3, cube * float(Fraction(2, 3) - Fraction(2 / 3)))
    tail = fma(cube * square, _polynomial(square, format.atanh_tail[1:]), s_lost / (1 - square))
    head, first_rounding = _sum_exactly(e * high, s * 2)
    head, second_rounding = _sum_exactly(head, second)
    head, lost = _sum_exactly(head, fma(tail, 2, fma(e, low, first_rounding + second_rounding + second_lost)))
    product = y * _log_at_ends(x, head)
    return exp(product, where(abs(product) < 2 * format.bias, fma(y, lost, fma(y, head, -product)), 0))


def power(x: Expr, y: Expr) -> Expr:
    """Squares and cubes are the usual powers, also where the exponent is known only in the run."""
    if x.dtype is not DType.f32:
        return when(equal(y, 2), x * x, _any_power(x, y))
    wide = x.cast(DType.f64)
    return when(equal(y, 2), x * x, when(equal(y, 3), (wide * wide * wide).cast(x.dtype), _any_power(x, y)))


def _any_power(x: Expr, y: Expr) -> Expr:
    is_whole = equal(floor(y), y)
    size = _positive_power(abs(x), y)
    size = where(is_whole & equal(floor(x), x) & (y > 0), round_even(size), size)  # It may be cast to an integer.
    signed = where(is_whole & (floor(y * 0.5) < y * 0.5), _with_sign_of(x, size), size)
    result = where(~is_whole & (x < 0) & (x > -math.inf), math.nan, signed)
    is_one = equal(y, 0) | equal(x, 1) | (equal(x, -1) & equal(abs(y), math.inf))
    return where(is_one, 1, where(is_nan(y), y, result))


# Trigonometry

_DIGIT_BITS = 26
_NEAR = 2**22


def _window(digits: Sequence[Expr], start: Expr, count: int) -> Sequence[Expr]:
    """`count` digits from `start` on, by one shift for each of its bits."""
    for bit in reversed(range((len(digits) - count).bit_length())):
        step = 1 << bit
        stays, kept = equal(start & step, 0), range(min(count + step - 1, len(digits)))
        digits = [where(stays, digits[n], digits[min(n + step, len(digits) - 1)]) for n in kept]
    return digits


def _far_quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """The quadrant of any angle, and the rest in radians.

    Every product of a half of x and a digit of 2 / π is exact, so whole turns drop out of it with no loss.
    The leading digits, which would give nothing else, are skipped.
    """
    format, wide = _FORMATS[x.dtype], x.cast(DType.f64)
    count, last_bit = (5 if x.dtype is DType.f32 else 8), format.mantissa_bits + 2
    exponent = (_bits(abs(x)) >> format.mantissa_bits).cast(DType.i32) - format.bias
    skipped = clip(exponent - last_bit, 0, format.bias - last_bit) / _DIGIT_BITS
    digits = fraction_digits(2 / PI, _DIGIT_BITS, (format.bias - last_bit) // _DIGIT_BITS + count)
    wide *= _power_of_two((skipped * -_DIGIT_BITS).cast(DType.i64), DType.f64)
    upper = (_bits(wide) & -(1 << _DIGIT_BITS + 1)).bitcast(DType.f64)
    turns = rest = lost = const(0, DType.f64)
    for place, digit in enumerate(_window([const(digit, DType.i32) for digit in digits], skipped, count), 1):
        for half in [wide] if x.dtype is DType.f32 else [upper, wide - upper]:
            product = half * (digit.cast(DType.f64) * 2.0 ** (-_DIGIT_BITS * place))
            whole = round_even(product)
            rest, rounding = _sum_exactly(rest, product - whole)
            lost += rounding
            turns, rest = turns + (whole - floor(whole * 0.25) * 4) + round_even(rest), rest - round_even(rest)
    return turns, (rest + lost) * (math.pi / 2)


def _near_quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    r = x.cast(DType.f64)
    turns = _nearest(r, 2 / math.pi)[0]
    for part in leading_parts(PI / 2, 30, 3 if x.dtype is DType.f32 else 4):
        r = fma(turns, -part, r)
    return turns, r


def _sine(x: Expr, phase: int) -> Expr:
    """Of x plus `phase` quarter turns."""

    def series(r: Expr, first: int) -> Expr:
        orders = range(first, 12 if x.dtype is DType.f32 else 20, 2)
        return _polynomial(r * r, [(-1) ** (n // 2) / math.factorial(n) for n in orders])

    def at(turns: Expr, r: Expr) -> Expr:
        quadrant = _nearest(turns, 1)[1] + phase
        value = where(equal(quadrant & 1, 0), fma(r * r * r, series(r, 3), r), series(r, 0))
        return where(equal(quadrant & 2, 0), value, -value).cast(x.dtype)

    result = when(abs(x) < _NEAR, at(*_near_quarter_turns(x)), at(*_far_quarter_turns(x)))
    return result if phase else where(equal(x, 0), x, result)


def atan(x: Expr) -> Expr:
    """Beyond tan(π/8), the angle is measured from the diagonal or from the vertical."""
    size, one = abs(x), const(1, x.dtype)
    is_low, is_steep = size < math.sqrt(2) - 1, size > math.sqrt(2) + 1
    r = where(is_low, size, where(is_steep, -1, size - 1)) / where(is_low, 1, where(is_steep, size, size + 1))
    eighths = where(is_low, 0, where(is_steep, 2, one))
    high, low = leading_parts(PI / 4, _FORMATS[x.dtype].mantissa_bits, 2)
    orders = range(3, 19 if x.dtype is DType.f32 else 43, 2)
    tail = _polynomial(r * r, [(-1) ** (n // 2) / n for n in orders])
    return _with_sign_of(x, fma(eighths, high, r + fma(r * r * r, tail, eighths * low)))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "erf": erf,
    "log": log,
    "log1p": log1p,
    "atan": atan,
    "pow": power,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
}
