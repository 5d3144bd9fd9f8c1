"""Rounds, moves and clips a float to a narrow integer in integer registers, since an FPU is slow to compare."""

from __future__ import annotations

from ...compiler.ir.arithmetic import clip, equal, where
from ...compiler.ir.dtypes import INTEGERS, DType, value_range
from ...compiler.ir.scalars import Expr, const, make
from ..llvm.dots import Instruction
from ..llvm.text import Body, Operand, literal, suffix


def _nearest(body: Body, x: Operand) -> Operand:
    """Both instructions round ties to even, and saturate."""
    if x.width == 1:
        bits = body.intrinsic("arm.vcvtr.f32", x.type, x)
        return body.value(f"bitcast float {bits} to i32", DType.i32)
    is_unsigned = literal(0, DType.i32)
    return Operand(body.intrinsic("arm.mve.vcvtn.v4i32.v4f32", "<4 x i32>", is_unsigned, x), DType.i32, x.width)


def _saturating_sum(body: Body, a: Operand, b: Operand) -> Operand:
    return Operand(body.intrinsic(f"sadd.sat.{suffix(a.dtype, a.width)}", a.type, a, b), a.dtype, a.width)


_VCVT = Instruction("vcvt", _nearest)
_QADD = Instruction("qadd", _saturating_sum)


def requantized(x: Expr) -> Expr | None:
    """For cast(min(max(round(real) + zero_point, low), high)), with the same result."""
    if x.op != "cast" or x.dtype not in INTEGERS or x.dtype.bytes > 2 or x.width not in (1, 4):
        return None
    (clipped,) = x.args
    if clipped.dtype is not DType.f32 or clipped.op != "min" or clipped.args[0].op != "max":
        return None
    (moved, low), high = clipped.args[0].args, clipped.args[1]
    rounded, zero_point = moved.args if moved.op == "add" else (moved, const(0, DType.f32))
    if rounded.op != "round" or not all(_is_integer_of(x.dtype, y) for y in (zero_point, low, high)):
        return None
    (real,) = rounded.args
    whole = make("instruction", DType.i32, (real,), attr=_VCVT)
    if zero_point.attr:
        whole = make("instruction", DType.i32, (whole, zero_point.cast(DType.i32)), attr=_QADD)
    return where(equal(real, real), clip(whole, int(low.attr), int(high.attr)), 0).cast(x.dtype)


def _is_integer_of(dtype: DType, x: Expr) -> bool:
    least, most = value_range(dtype)
    return x.op == "const" and least <= x.attr <= most and x.attr == int(x.attr)
