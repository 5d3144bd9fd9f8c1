"""The functions that LLVM calls on 32-bit Arm for want of instructions, since no library will supply them.

They take their operands in the core registers (`arm_aapcscc`), but for the ones that stand in for libm's.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from .soft_floats import DOUBLES, FLOATS_AND_LONGS

_TWO_TO_32 = "0x41F0000000000000"

# A double holds the quotient of two 32-bit numbers closely enough that truncating it is exact.
_SHORT_DIVISION = """
define internal arm_aapcscc {{i32, i32}} @__aeabi_{u}idivmod(i32 %a, i32 %b) #0 {{
  %x = {sign}itofp i32 %a to double
  %y = {sign}itofp i32 %b to double
  %ratio = fdiv double %x, %y
  %quotient = fpto{sign}i double %ratio to i32
  %whole = mul i32 %quotient, %b
  %rest = sub i32 %a, %whole
  %half = insertvalue {{i32, i32}} poison, i32 %quotient, 0
  %both = insertvalue {{i32, i32}} %half, i32 %rest, 1
  ret {{i32, i32}} %both
}}
define internal arm_aapcscc i32 @__aeabi_{u}idiv(i32 %a, i32 %b) #0 {{
  %both = call arm_aapcscc {{i32, i32}} @__aeabi_{u}idivmod(i32 %a, i32 %b)
  %quotient = extractvalue {{i32, i32}} %both, 0
  ret i32 %quotient
}}
"""

# Indices nearly always fit 32 bits. The rest is divided a bit at a time.
_LONG_DIVISION = """
define internal arm_aapcscc {i64, i64} @__aeabi_uldivmod(i64 %a, i64 %b) #0 {
start:
  %either = or i64 %a, %b
  %fits = icmp ult i64 %either, 4294967296
  br i1 %fits, label %short, label %step
short:
  %x = trunc i64 %a to i32
  %y = trunc i64 %b to i32
  %narrow = udiv i32 %x, %y
  %widened = zext i32 %narrow to i64
  br label %done
step:
  %left = phi i32 [64, %start], [%fewer, %step]
  %bits = phi i64 [%a, %start], [%marked, %step]
  %held = phi i64 [0, %start], [%kept, %step]
  %doubled = call i64 @llvm.fshl.i64(i64 %held, i64 %bits, i64 1)
  %goes = icmp uge i64 %doubled, %b
  %less = sub i64 %doubled, %b
  %kept = select i1 %goes, i64 %less, i64 %doubled
  %shifted = shl i64 %bits, 1
  %bit = zext i1 %goes to i64
  %marked = or i64 %shifted, %bit
  %fewer = sub i32 %left, 1
  %ended = icmp eq i32 %fewer, 0
  br i1 %ended, label %done, label %step
done:
  %quotient = phi i64 [%widened, %short], [%marked, %step]
  %whole = mul i64 %quotient, %b
  %rest = sub i64 %a, %whole
  %half = insertvalue {i64, i64} poison, i64 %quotient, 0
  %both = insertvalue {i64, i64} %half, i64 %rest, 1
  ret {i64, i64} %both
}
define internal arm_aapcscc {i64, i64} @__aeabi_ldivmod(i64 %a, i64 %b) #0 {
  %x = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %y = call i64 @llvm.abs.i64(i64 %b, i1 false)
  %size = udiv i64 %x, %y
  %signs = xor i64 %a, %b
  %is_negative = icmp slt i64 %signs, 0
  %negated = sub i64 0, %size
  %quotient = select i1 %is_negative, i64 %negated, i64 %size
  %whole = mul i64 %quotient, %b
  %rest = sub i64 %a, %whole
  %half = insertvalue {i64, i64} poison, i64 %quotient, 0
  %both = insertvalue {i64, i64} %half, i64 %rest, 1
  ret {i64, i64} %both
}
"""

# Each half converts exactly, so the sum rounds once. For a float, the bits that a double would round away
# are first gathered into one that it keeps.
_FROM_LONG = """
define internal arm_aapcscc double @__aeabi_{u}l2d(i64 %a) #0 {{
  %shifted = lshr i64 %a, 32
  %high = trunc i64 %shifted to i32
  %low = trunc i64 %a to i32
  %x = {sign}itofp i32 %high to double
  %y = uitofp i32 %low to double
  %scaled = fmul double %x, {two_to_32}
  %sum = fadd double %scaled, %y
  ret double %sum
}}
define internal arm_aapcscc float @__aeabi_{u}l2f(i64 %a) #0 {{
  %centred = add i64 %a, {centre}
  %is_exact = icmp ult i64 %centred, 9007199254740992
  %dropped = and i64 %a, 2047
  %carry = add i64 %dropped, 2047
  %sticky = or i64 %a, %carry
  %odd = and i64 %sticky, -2048
  %safe = select i1 %is_exact, i64 %a, i64 %odd
  %wide = call arm_aapcscc double @__aeabi_{u}l2d(i64 %safe)
  %result = fptrunc double %wide to float
  ret float %result
}}
"""

_TO_LONG = f"""
define internal arm_aapcscc i64 @__aeabi_d2ulz(double %x) #0 {{
  %scaled = fdiv double %x, {_TWO_TO_32}
  %high = fptoui double %scaled to i32
  %taken = uitofp i32 %high to double
  %whole = fmul double %taken, {_TWO_TO_32}
  %rest = fsub double %x, %whole
  %low = fptoui double %rest to i32
  %a = zext i32 %high to i64
  %b = zext i32 %low to i64
  %shifted = shl i64 %a, 32
  %sum = or i64 %shifted, %b
  ret i64 %sum
}}
define internal arm_aapcscc i64 @__aeabi_d2lz(double %x) #0 {{
  %size = call double @llvm.fabs.f64(double %x)
  %a = call arm_aapcscc i64 @__aeabi_d2ulz(double %size)
  %is_negative = fcmp olt double %x, 0.0
  %negated = sub i64 0, %a
  %result = select i1 %is_negative, i64 %negated, i64 %a
  ret i64 %result
}}
"""

_FLOAT_TO_LONG = """
define internal arm_aapcscc i64 @__aeabi_f2{u}lz(float %x) #0 {{
  %wide = fpext float %x to double
  %result = call arm_aapcscc i64 @__aeabi_d2{u}lz(double %wide)
  ret i64 %result
}}
"""

# Adding a large number pushes the fraction out. Floor and ceiling then step back if that went the wrong way.
_ROUNDING = """
define internal {type} @{name}({type} %x) #0 {{
  %size = call {type} @llvm.fabs.{suffix}({type} %x)
  %pushed = fadd {type} %size, {large}
  %rounded = fsub {type} %pushed, {large}
  %near = call {type} @llvm.copysign.{suffix}({type} %rounded, {type} %x)
  %is_past = fcmp {past} {type} %near, %x
  %back = fadd {type} %near, {step}
  %chosen = select i1 %is_past, {type} %back, {type} %near
  %signed = call {type} @llvm.copysign.{suffix}({type} %chosen, {type} %x)
  %has_fraction = fcmp olt {type} %size, {large}
  %result = select i1 %has_fraction, {type} %signed, {type} %x
  ret {type} %result
}}
"""


def _for_both_signs(template: str) -> str:
    signs = ("u", "u", 0), ("", "s", 2**52)
    return "".join(template.format(u=u, sign=sign, centre=centre, two_to_32=_TWO_TO_32) for u, sign, centre in signs)


# Each table is by a pattern for the instructions that may need them.
_ROUNDINGS = {
    rf"@llvm\.{name}\.(v\d+)?{suffix}": _ROUNDING.format(
        name=name + ending, type=type, suffix=suffix, large=large, past=past, step=step
    )
    for name, past, step in (("floor", "ogt", -1.0), ("ceil", "olt", 1.0), ("roundeven", "false", 0.0))
    for type, suffix, ending, large in (("float", "f32", "f", 2.0**23), ("double", "f64", "", 2.0**52))
}
_FOR_ARMV7 = {
    r"= [su](div|rem) ": _LONG_DIVISION + _for_both_signs(_SHORT_DIVISION),
    r"= [su]itofp ": _for_both_signs(_FROM_LONG),
    r"fpto[su]i": _TO_LONG + _for_both_signs(_FLOAT_TO_LONG),
    **_ROUNDINGS,
}
_FOR_CORTEX_M = {
    r"= [su](div|rem) (<\d+ x )?i64": _LONG_DIVISION,
    r"= [su]itofp (<\d+ x )?i64|fpto[su]i .* to (<\d+ x )?i64|\bdouble\b": FLOATS_AND_LONGS,
    r"\bdouble\b": DOUBLES,
    **_ROUNDINGS,
}


def _matching(table: Mapping[str, str], source: str) -> str:
    return "".join(helpers for pattern, helpers in table.items() if re.search(pattern, source))


for_armv7 = functools.partial(_matching, _FOR_ARMV7)
for_cortex_m = functools.partial(_matching, _FOR_CORTEX_M)
