"""Rounds, moves and clips a float to a narrow integer without comparing floats, at which an FPU is slow."""

from __future__ import annotations

from ...compiler.ir.arithmetic import clip
from ...compiler.ir.dtypes import DType, value_range
from ...compiler.ir.expansions.quantizing import clipped_cast
from ...compiler.ir.scalars import Expr, const, make
from ..llvm.dots import Instruction
from ..llvm.text import Body, Operand, suffix, type_name

# Adding this rounds to even whatever is below 2**22. What is larger saturates either way.
_PUSHES_OUT_THE_FRACTION = 1.5 * 2**23


def _saturated(body: Body, x: Operand) -> Operand:
    name = f"fptosi.sat.{suffix(DType.i32, x.width)}.{suffix(DType.f32, x.width)}"
    return Operand(body.intrinsic(name, type_name(DType.i32, x.width), x), DType.i32, x.width)


_VCVT = Instruction("vcvt", _saturated)


def requantized(x: Expr) -> Expr | None:
    """For cast(min(max(round(real) + zero_point, low), high)), with the same result. A NaN gives 0."""
    if (parts := clipped_cast(x)) is None:
        return None
    moved, low, high = parts
    rounded, zero_point = moved.args if moved.op == "add" else (moved, const(0, DType.f32))
    if rounded.op != "round" or not all(_is_integer_of(x.dtype, y) for y in (zero_point, low, high)):
        return None
    if not low.attr <= 0 <= high.attr:
        return None
    (real,) = rounded.args
    whole = real + _PUSHES_OUT_THE_FRACTION - (_PUSHES_OUT_THE_FRACTION - float(zero_point.attr))
    return clip(make("instruction", DType.i32, (whole,), attr=_VCVT), int(low.attr), int(high.attr)).cast(x.dtype)


def _is_integer_of(dtype: DType, x: Expr) -> bool:
    least, most = value_range(dtype)
    return x.op == "const" and least <= x.attr <= most and x.attr == int(x.attr)
