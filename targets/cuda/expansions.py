"""Operations in terms of `intrinsics`, with the guards that give them the same meaning as on a CPU."""

from __future__ import annotations

from ...compiler.ir.arithmetic import equal, is_nan, where
from ...compiler.ir.dtypes import FLOATS, SIGNED, DType
from ...compiler.ir.expansions import operations
from ...compiler.ir.scalars import Expr, const, make, saturating_step
from .trigonometry import sine

# NVIDIA's library serves these in float32. It runs on the special function units, and needs no float64.
_LIBRARY = frozenset({"exp", "expm1", "log", "log1p", "tanh", "erf", "atan", "pow"})
# The prefix of an operation whose operands have been made safe.
RAW = "raw "


def expand(x: Expr) -> Expr | None:
    if x.dtype is DType.f32 and x.op in ("sin", "cos"):
        return sine(x.args[0], phase=int(x.op == "cos"))
    if x.dtype is DType.f32 and x.op in _LIBRARY:
        return None
    if (shared := operations.expand(x, has_half_conversions=True)) is not None:
        return shared
    if x.op in ("max", "min"):
        a, b = x.args
        chosen = where(b < a if x.op == "max" else a < b, a, b)
        return where(is_nan(a), a, chosen) if x.dtype in FLOATS else chosen
    if x.op == "cast":
        return _cast(x.args[0], x.dtype)
    return None if x.dtype in FLOATS else _integer(x.op, *x.args)


def _raw(op: str, dtype: DType, *args: Expr) -> Expr:
    return Expr.intern(RAW + op, dtype, args, (), None)


def _cast(x: Expr, to: DType) -> Expr | None:
    if to is DType.bool:
        return ~equal(x, 0)
    if x.dtype is DType.bool:
        return make("select", to, (x, const(1, to), const(0, to)))
    if x.dtype in FLOATS and to not in FLOATS:
        return where(is_nan(x), 0, _raw("saturate", saturating_step(to), x)).cast(to)
    return None


def _integer(op: str, x: Expr, *others: Expr) -> Expr | None:
    is_signed = x.dtype in SIGNED
    match op:
        case "floor" | "ceil" | "round":
            return x
        case "abs":
            return where(x < 0, -x, x) if is_signed else x
        case "fma":
            return x * others[0] + others[1]
        case "shl" | "shr":
            (count,), last = others, 8 * x.dtype.bytes - 1
            fits = (count >= 0) & (count <= last)
            shifted = _raw(op, x.dtype, x, where(fits, count, last))
            return shifted if op == "shr" and is_signed else where(fits, shifted, 0)
        case "div" | "rem":
            (divisor,) = others
            by_minus_one = equal(divisor, -1) if is_signed else const(False, DType.bool)
            result = _raw(op, x.dtype, x, where(equal(divisor, 0) | by_minus_one, 1, divisor))
            return where(equal(divisor, 0), 0, where(by_minus_one, -x, result) if op == "div" else result)
    return None
