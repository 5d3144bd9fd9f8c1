"""float64 in integer arithmetic, for cores whose FPU has only float32; and their conversions of 64-bit integers.

Each operation finds its result exactly, as a sign, a 128-bit magnitude and a power of two, and rounds that once. Zeros,
infinities and NaNs are left to the FPU, which is given a float32 of the same kind for each operand.
"""

from __future__ import annotations

from typing import NamedTuple


class _Format(NamedTuple):
    """`letter` is the type's in the names of Arm's run-time ABI."""

    letter: str
    bits: int
    fraction_bits: int

    @property
    def word(self) -> str:
        return f"i{self.bits}"

    @property
    def top_exponent(self) -> int:
        return (1 << self.bits - 1 - self.fraction_bits) - 1

    @property
    def infinity(self) -> int:
        return self.top_exponent << self.fraction_bits


_FLOAT = _Format("f", 32, 23)
_DOUBLE = _Format("d", 64, 52)
_ONE, _SIGN = 0x3FF << 52, -(2**63)


def _packing(f: _Format) -> str:
    """`unpack` and `pack`. An unpacked magnitude has its highest bit at 62, and zero has a very low exponent."""
    word, bias = f.word, f.top_exponent // 2
    return f"""
define internal {{i64, i32}} @unpack.{f.letter}({word} %bits) #0 {{
  %wide = {"bitcast" if f.bits == 64 else "zext"} {word} %bits to i64
  %fraction = and i64 %wide, {2**f.fraction_bits - 1}
  %shifted = lshr i64 %wide, {f.fraction_bits}
  %signed_field = trunc i64 %shifted to i32
  %field = and i32 %signed_field, {f.top_exponent}
  %is_subnormal = icmp eq i32 %field, 0
  %with_one = or i64 %fraction, {2**f.fraction_bits}
  %magnitude = select i1 %is_subnormal, i64 %fraction, i64 %with_one
  %zeros = call i64 @llvm.ctlz.i64(i64 %magnitude, i1 false)
  %lift = sub i64 %zeros, 1
  %lifted = shl i64 %magnitude, %lift
  %short_lift = trunc i64 %lift to i32
  %biased = call i32 @llvm.umax.i32(i32 %field, i32 1)
  %unbiased = sub i32 %biased, {bias + f.fraction_bits}
  %lowered = sub i32 %unbiased, %short_lift
  %is_zero = icmp eq i64 %magnitude, 0
  %exponent = select i1 %is_zero, i32 -100000, i32 %lowered
  %half = insertvalue {{i64, i32}} poison, i64 %lifted, 0
  %both = insertvalue {{i64, i32}} %half, i32 %exponent, 1
  ret {{i64, i32}} %both
}}
define internal {word} @pack.{f.letter}(i1 %is_negative, i128 %magnitude, i32 %exponent) #0 {{
  %odd = or i128 %magnitude, 1
  %zeros = call i128 @llvm.ctlz.i128(i128 %odd, i1 false)
  %lifted = shl i128 %magnitude, %zeros
  %short_zeros = trunc i128 %zeros to i32
  %raised = add i32 %exponent, {127 + bias - 1}
  %field = sub i32 %raised, %short_zeros
  %deficit = call i32 @llvm.smin.i32(i32 %field, i32 0)
  %drop = sub i32 {127 - f.fraction_bits - 2}, %deficit
  %guarded = call i128 @shift.sticky(i128 %lifted, i32 %drop)
  %quarters = trunc i128 %guarded to i64
  %whole = lshr i64 %quarters, 2
  %parity = and i64 %whole, 1
  %tie_breaker = add i64 %parity, 1
  %nudged = add i64 %quarters, %tie_breaker
  %rounded = lshr i64 %nudged, 2
  %floored = sub i32 %field, %deficit
  %capped = call i32 @llvm.smin.i32(i32 %floored, i32 {f.top_exponent})
  %wide_field = zext i32 %capped to i64
  %placed = shl i64 %wide_field, {f.fraction_bits}
  %sum = add i64 %placed, %rounded
  %bounded = call i64 @llvm.umin.i64(i64 %sum, i64 {f.infinity})
  %is_zero = icmp eq i128 %magnitude, 0
  %size = select i1 %is_zero, i64 0, i64 %bounded
  %narrow = {"bitcast" if f.bits == 64 else "trunc"} i64 %size to {word}
  %sign = select i1 %is_negative, {word} {-(2 ** (f.bits - 1))}, {word} 0
  %bits = or {word} %narrow, %sign
  ret {word} %bits
}}
"""


# The lowest bit of the result is set if any that was shifted out is.
_STICKY_SHIFT = """
define internal i128 @shift.sticky(i128 %x, i32 %count) #0 {
  %bounded = call i32 @llvm.umin.i32(i32 %count, i32 127)
  %wide = zext i32 %bounded to i128
  %kept = lshr i128 %x, %wide
  %back = shl i128 %kept, %wide
  %is_inexact = icmp ne i128 %back, %x
  %sticky = zext i1 %is_inexact to i128
  %result = or i128 %kept, %sticky
  ret i128 %result
}
"""


def _unpacked(name: str, f: _Format = _DOUBLE) -> str:
    """Lines that name the parts of an operand."""
    return f"""%{name}.parts = call {{i64, i32}} @unpack.{f.letter}({f.word} %{name})
  %{name}.short = extractvalue {{i64, i32}} %{name}.parts, 0
  %{name}.magnitude = zext i64 %{name}.short to i128
  %{name}.exponent = extractvalue {{i64, i32}} %{name}.parts, 1
  %{name}.is_negative = icmp slt {f.word} %{name}, 0"""


def _with_integers(f: _Format) -> str:
    """Conversions to an integer that cannot hold the result may give anything."""
    word = f.word
    return f"""
define internal arm_aapcscc {word} @__aeabi_ul2{f.letter}(i64 %a) #0 {{
  %magnitude = zext i64 %a to i128
  %bits = call {word} @pack.{f.letter}(i1 false, i128 %magnitude, i32 0)
  ret {word} %bits
}}
define internal arm_aapcscc {word} @__aeabi_l2{f.letter}(i64 %a) #0 {{
  %is_negative = icmp slt i64 %a, 0
  %size = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %magnitude = zext i64 %size to i128
  %bits = call {word} @pack.{f.letter}(i1 %is_negative, i128 %magnitude, i32 0)
  ret {word} %bits
}}
define internal arm_aapcscc i64 @__aeabi_{f.letter}2lz({word} %a) #0 {{
  {_unpacked("a", f)}
  %doubled = shl i64 %a.short, 1
  %drop = sub i32 1, %a.exponent
  %wide_drop = zext i32 %drop to i64
  %shifted = lshr i64 %doubled, %wide_drop
  %has_whole_part = icmp ult i32 %drop, 64
  %size = select i1 %has_whole_part, i64 %shifted, i64 0
  %negated = sub i64 0, %size
  %result = select i1 %a.is_negative, i64 %negated, i64 %size
  ret i64 %result
}}
@__aeabi_{f.letter}2ulz = internal alias i64 ({word}), ptr @__aeabi_{f.letter}2lz
"""


def _between(source: _Format, result: _Format) -> str:
    return f"""
define internal arm_aapcscc {result.word} @__aeabi_{source.letter}2{result.letter}({source.word} %a) #0 {{
  {_unpacked("a", source)}
  %size = and {source.word} %a, {2 ** (source.bits - 1) - 1}
  %is_finite = icmp ult {source.word} %size, {source.infinity}
  %exponent = select i1 %is_finite, i32 %a.exponent, i32 100000
  %bits = call {result.word} @pack.{result.letter}(i1 %a.is_negative, i128 %a.magnitude, i32 %exponent)
  %is_nan = icmp ugt {source.word} %size, {source.infinity}
  %quiet = select i1 %is_nan, {result.word} {2 ** (result.fraction_bits - 1)}, {result.word} 0
  %result = or {result.word} %bits, %quiet
  ret {result.word} %result
}}
"""


def _by_way_of(name: str, parameters: str, result: str, *lines: str) -> str:
    """A function whose last line gives its result."""
    body = "\n  ".join([*lines[:-1], f"%result = {lines[-1]}", f"ret {result} %result"])
    return f"define internal arm_aapcscc {result} @__aeabi_{name}({parameters}) #0 {{\n  {body}\n}}\n"


_SHORT_INTEGERS = "".join(
    _by_way_of(f"{u}i2d", "i32 %a", "i64", f"%x = {extend} i32 %a to i64", "call arm_aapcscc i64 @__aeabi_l2d(i64 %x)")
    + _by_way_of(f"d2{u}iz", "i64 %a", "i32", "%x = call arm_aapcscc i64 @__aeabi_d2lz(i64 %a)", "trunc i64 %x to i32")
    for u, extend in (("", "sext"), ("u", "zext"))
)

# `kind` keeps zeros, infinities and NaNs, and turns any other number into 1 or -1.
_KINDS = f"""
define internal float @kind(i64 %a) #0 {{
  %size = and i64 %a, {~_SIGN}
  %less = sub i64 %size, 1
  %is_ordinary = icmp ult i64 %less, {_DOUBLE.infinity - 1}
  %sign = and i64 %a, {_SIGN}
  %unit = or i64 %sign, {_ONE}
  %plain = select i1 %is_ordinary, i64 %unit, i64 %a
  %bits = call arm_aapcscc i32 @__aeabi_d2f(i64 %plain)
  %result = bitcast i32 %bits to float
  ret float %result
}}
define internal i64 @either(i1 %is_ordinary, i64 %ordinary, float %special) #0 {{
  %bits = bitcast float %special to i32
  %wide = call arm_aapcscc i64 @__aeabi_f2d(i32 %bits)
  %result = select i1 %is_ordinary, i64 %ordinary, i64 %wide
  ret i64 %result
}}
"""

# The magnitudes end in 20 zeros or more, so bits are shifted out only where little can cancel.
_MULTIPLY_ADD = f"""
define internal i64 @multiply.add(i64 %a, i64 %b, i64 %c) #0 {{
  {_unpacked("a")}
  {_unpacked("b")}
  {_unpacked("c")}
  %product = mul i128 %a.magnitude, %b.magnitude
  %product.exponent = add i32 %a.exponent, %b.exponent
  %product.is_negative = xor i1 %a.is_negative, %b.is_negative
  %addend = shl i128 %c.magnitude, 62
  %addend.exponent = sub i32 %c.exponent, 62
  %exponent = call i32 @llvm.smax.i32(i32 %product.exponent, i32 %addend.exponent)
  %product.drop = sub i32 %exponent, %product.exponent
  %addend.drop = sub i32 %exponent, %addend.exponent
  %x = call i128 @shift.sticky(i128 %product, i32 %product.drop)
  %y = call i128 @shift.sticky(i128 %addend, i32 %addend.drop)
  %signs_differ = xor i1 %product.is_negative, %c.is_negative
  %minus_y = sub i128 0, %y
  %signed_y = select i1 %signs_differ, i128 %minus_y, i128 %y
  %sum = add i128 %x, %signed_y
  %is_flipped = icmp slt i128 %sum, 0
  %magnitude = call i128 @llvm.abs.i128(i128 %sum, i1 false)
  %is_negative = xor i1 %product.is_negative, %is_flipped
  %ordinary = call i64 @pack.d(i1 %is_negative, i128 %magnitude, i32 %exponent)
  %a.kind = call float @kind(i64 %a)
  %b.kind = call float @kind(i64 %b)
  %c.kind = call float @kind(i64 %c)
  %special = call float @llvm.fma.f32(float %a.kind, float %b.kind, float %c.kind)
  %size = call float @llvm.fabs.f32(float %special)
  %is_finite = fcmp ole float %size, 2.0
  %is_not_zero = icmp ne i128 %sum, 0
  %is_ordinary = and i1 %is_finite, %is_not_zero
  %result = call i64 @either(i1 %is_ordinary, i64 %ordinary, float %special)
  ret i64 %result
}}
define internal double @fma(double %x, double %y, double %z) #0 {{
  %a = bitcast double %x to i64
  %b = bitcast double %y to i64
  %c = bitcast double %z to i64
  %bits = call i64 @multiply.add(i64 %a, i64 %b, i64 %c)
  %result = bitcast i64 %bits to double
  ret double %result
}}
""" + "".join(
    _by_way_of(name, "i64 %a, i64 %b", "i64", f"call i64 @multiply.add({operands})")
    for name, operands in {
        "dadd": f"i64 %b, i64 {_ONE}, i64 %a",
        "dsub": f"i64 %b, i64 {_ONE + _SIGN}, i64 %a",
        "dmul": f"i64 %a, i64 %b, i64 {_SIGN}",
    }.items()
)


def _by_bits(measure: str) -> str:
    """Lines that find the largest 64-bit %found whose product with `measure` is at most %goal, and round it."""
    return f"""br label %step
step:
  %bit = phi i64 [{_SIGN}, %start], [%lower, %step]
  %so_far = phi i64 [0, %start], [%found, %step]
  %was_exact = phi i1 [false, %start], [%is_exact, %step]
  %short_trial = or i64 %so_far, %bit
  %trial = zext i64 %short_trial to i128
  %product = mul i128 %trial, {measure}
  %fits = icmp ule i128 %product, %goal
  %hits = icmp eq i128 %product, %goal
  %is_exact = or i1 %was_exact, %hits
  %found = select i1 %fits, i64 %short_trial, i64 %so_far
  %lower = lshr i64 %bit, 1
  %is_last = icmp eq i64 %lower, 0
  br i1 %is_last, label %done, label %step
done:
  %odd = or i64 %found, 1
  %sticky = select i1 %is_exact, i64 %found, i64 %odd
  %magnitude = zext i64 %sticky to i128
  %ordinary = call i64 @pack.d(i1 %is_negative, i128 %magnitude, i32 %exponent)
  %size = call float @llvm.fabs.f32(float %special)
  %is_ordinary = fcmp oeq float %size, 1.0
  %bits = call i64 @either(i1 %is_ordinary, i64 %ordinary, float %special)"""


_DIVISION = f"""
define internal arm_aapcscc i64 @__aeabi_ddiv(i64 %a, i64 %b) #0 {{
start:
  {_unpacked("a")}
  {_unpacked("b")}
  %goal = shl i128 %a.magnitude, 62
  %difference = sub i32 %a.exponent, %b.exponent
  %exponent = sub i32 %difference, 62
  %is_negative = xor i1 %a.is_negative, %b.is_negative
  %a.kind = call float @kind(i64 %a)
  %b.kind = call float @kind(i64 %b)
  %special = fdiv float %a.kind, %b.kind
  {_by_bits("%b.magnitude")}
  ret i64 %bits
}}
"""

_SQUARE_ROOT = f"""
define internal double @sqrt(double %x) #0 {{
start:
  %a = bitcast double %x to i64
  {_unpacked("a")}
  %is_odd = trunc i32 %a.exponent to i1
  %lift = select i1 %is_odd, i128 63, i128 62
  %goal = shl i128 %a.magnitude, %lift
  %half = ashr i32 %a.exponent, 1
  %exponent = sub i32 %half, 31
  %is_negative = bitcast i1 false to i1
  %a.kind = call float @kind(i64 %a)
  %special = call float @llvm.sqrt.f32(float %a.kind)
  {_by_bits("%trial")}
  %result = bitcast i64 %bits to double
  ret double %result
}}
"""

# `order` gives -1, 0, 1 or NaN, to be compared with 0.
_COMPARISONS = f"""
define internal float @order(i64 %a, i64 %b) #0 {{
  %a.size = and i64 %a, {~_SIGN}
  %b.size = and i64 %b, {~_SIGN}
  %a.negated = sub i64 {_SIGN}, %a
  %b.negated = sub i64 {_SIGN}, %b
  %a.is_negative = icmp slt i64 %a, 0
  %b.is_negative = icmp slt i64 %b, 0
  %x = select i1 %a.is_negative, i64 %a.negated, i64 %a
  %y = select i1 %b.is_negative, i64 %b.negated, i64 %b
  %sign = call i32 @llvm.scmp.i32.i64(i64 %x, i64 %y)
  %ordered = sitofp i32 %sign to float
  %larger = call i64 @llvm.umax.i64(i64 %a.size, i64 %b.size)
  %is_nan = icmp ugt i64 %larger, {_DOUBLE.infinity}
  %result = select i1 %is_nan, float 0x7FF8000000000000, float %ordered
  ret float %result
}}
""" + "".join(
    _by_way_of(
        f"dcmp{name}",
        "i64 %a, i64 %b",
        "i32",
        "%order = call float @order(i64 %a, i64 %b)",
        f"%holds = fcmp {'uno' if name == 'un' else f'o{name}'} float %order, 0.0",
        "zext i1 %holds to i32",
    )
    for name in ("eq", "lt", "le", "gt", "ge", "un")
)

FLOATS_AND_LONGS = _STICKY_SHIFT + _packing(_FLOAT) + _with_integers(_FLOAT)
# These need the above.
DOUBLES = "".join(
    [
        *(_packing(_DOUBLE), _with_integers(_DOUBLE), _between(_FLOAT, _DOUBLE), _between(_DOUBLE, _FLOAT)),
        *(_SHORT_INTEGERS, _KINDS, _MULTIPLY_ADD, _DIVISION, _SQUARE_ROOT, _COMPARISONS),
    ]
)
