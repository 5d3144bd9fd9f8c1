"""Single operations as LLVM instructions. None of them has undefined behaviour."""

from __future__ import annotations

import math

from ...compiler.ir.dtypes import FLOATS, SIGNED, DType, value_range
from ...compiler.ir.scalars import saturating_step
from .text import Body, Operand, literal, suffix, type_name, vector_of

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "fma": "fma",
}
_INTEGER_INSTRUCTIONS = {"add", "sub", "mul", "and", "or", "xor"}
_FLOATS_IN_A_REGISTER = 4


def operate(body: Body, op: str, *args: Operand) -> Operand:
    width = max(arg.width for arg in args)
    if op == "select":
        condition, a, b = args[0], body.splat(args[1], width), body.splat(args[2], width)
        return body.value(f"select {condition}, {a}, {b}", a.dtype, width)
    wide = [body.splat(arg, width) for arg in args]
    if op in ("eq", "lt", "le"):
        a, b = wide
        if a.dtype in FLOATS:
            return _compare_floats(body, f"o{op}", a, b)
        sign = "" if op == "eq" else "s" if a.dtype in SIGNED else "u"
        return body.value(f"icmp {sign}{op} {a}, {b.name}", DType.bool, width)
    return _float(body, op, *wide) if args[0].dtype in FLOATS else _integer(body, op, *wide)


def _compare_floats(body: Body, condition: str, a: Operand, b: Operand) -> Operand:
    if a.width == 1 or body.module.features.float_vector_comparisons:
        return body.value(f"fcmp {condition} {a}, {b.name}", DType.bool, a.width)
    result = Operand("poison", DType.bool, a.width)
    for lane in map(literal, range(a.width)):
        holds = _compare_floats(body, condition, lane_of(body, a, lane), lane_of(body, b, lane))
        result = body.value(f"insertelement {result}, {holds}, {lane}", DType.bool, a.width)
    return result


def binary(body: Body, instruction: str, a: Operand, b: Operand) -> Operand:
    width = max(a.width, b.width)
    return body.value(f"{instruction} {body.splat(a, width)}, {body.splat(b, width).name}", a.dtype, width)


def _intrinsic(body: Body, name: str, x: Operand, *more: Operand) -> Operand:
    return Operand(body.intrinsic(f"{name}.{suffix(x.dtype, x.width)}", x.type, x, *more), x.dtype, x.width)


def _float(body: Body, op: str, x: Operand, *more: Operand) -> Operand:
    if op in _FLOAT_INSTRUCTIONS:
        return binary(body, _FLOAT_INSTRUCTIONS[op], x, *more)
    if op == "neg":
        return body.value(f"fneg {x}", x.dtype, x.width)
    if op in ("max", "min"):
        # A NaN on either side wins. Against a constant, this is a single instruction on x86.
        (y,) = more
        a, b = (y, x) if x.name.startswith("%") and not y.name.startswith("%") else (x, y)
        result = operate(body, "select", operate(body, "lt", *((b, a) if op == "max" else (a, b))), a, b)
        # With `a` for the NaN, LLVM would join the two tests, and a scalar would branch on its value.
        return operate(body, "select", _compare_floats(body, "uno", a, a), literal(math.nan, x.dtype), result)
    if op == "fma" and not body.module.features.fma:
        return binary(body, "fadd", binary(body, "fmul", x, more[0]), more[1])
    return _intrinsic(body, _FLOAT_INTRINSICS[op], x, *more)


def _integer(body: Body, op: str, x: Operand, *more: Operand) -> Operand:
    signed, zero = x.dtype in SIGNED, literal(0, x.dtype)
    if op in _INTEGER_INSTRUCTIONS:
        return binary(body, op, x, *more)
    match op:
        case "not":
            return binary(body, "xor", x, literal(-1, x.dtype))
        case "neg":
            return binary(body, "sub", zero, x)
        case "abs":
            return _intrinsic(body, "abs", x, literal(False, DType.bool)) if signed else x
        case "max" | "min":
            return _intrinsic(body, ("s" if signed else "u") + op, x, *more)
        case "fma":
            return binary(body, "add", binary(body, "mul", x, more[0]), more[1])
        case "floor" | "ceil" | "round":
            return x
        case "shl" | "shr":
            return _shift(body, op, x, *more)
        case "div" | "rem":
            return _divide(body, op, x, *more)
    raise AssertionError(f"{op} is not defined on {x.dtype}")


def _shift(body: Body, op: str, x: Operand, count: Operand) -> Operand:
    last = literal(8 * x.dtype.bytes - 1, x.dtype, x.width)
    fits = body.value(f"icmp ule {count}, {last.name}", DType.bool, x.width)
    if op == "shr" and x.dtype in SIGNED:
        return binary(body, "ashr", x, operate(body, "select", fits, count, last))
    return operate(body, "select", fits, binary(body, "shl" if op == "shl" else "lshr", x, count), literal(0, x.dtype))


def _divide(body: Body, op: str, x: Operand, divisor: Operand) -> Operand:
    """The hardware traps on a divisor of 0, and of -1 under the least integer: divide by 1 there, and mend."""
    signed, zero, one = x.dtype in SIGNED, literal(0, x.dtype), literal(1, x.dtype)
    by_zero = operate(body, "eq", divisor, zero)
    by_minus_one = operate(body, "eq", divisor, literal(-1, x.dtype)) if signed else literal(False, DType.bool)
    safe = operate(body, "select", binary(body, "or", by_zero, by_minus_one), one, divisor)
    result = binary(body, ("s" if signed else "u") + op, x, safe)
    if op == "div":
        result = operate(body, "select", by_minus_one, operate(body, "neg", x), result)
    return operate(body, "select", by_zero, zero, result)


def unscaled(body: Body, x: Operand) -> Operand:
    """Floats beside a conversion. LLVM would fold a power of two that multiplies them into it.

    The assembly that hides them takes one register at a time.
    """
    if x.width == 1 or x.dtype is not DType.f32 or body.module.features.fixed_point_conversions:
        return x
    lanes, result = range(x.width), x
    for first in range(0, x.width, _FLOATS_IN_A_REGISTER):
        own = range(first, first + _FLOATS_IN_A_REGISTER)
        piece = shuffle(body, x, x, own)
        hidden = body.value(
            f'call {piece.type} asm "", "=w,0"({piece}) nounwind willreturn memory(none)', x.dtype, len(own)
        )
        repeated = shuffle(body, hidden, hidden, [lane % len(own) for lane in lanes])
        result = shuffle(body, result, repeated, [x.width + lane if lane in own else lane for lane in lanes])
    return result


def _saturate(body: Body, x: Operand, to: DType) -> Operand:
    """LLVM's own saturating conversion takes a vector apart on x86."""
    name = body.name(f"fpto{'s' if to in SIGNED else 'u'}i {unscaled(body, x)} to {type_name(to, x.width)}")
    result, (low, high) = body.value(f"freeze {Operand(name, to, x.width)}", to, x.width), value_range(to)
    result = operate(body, "select", operate(body, "le", x, literal(low, x.dtype)), literal(low, to), result)
    result = operate(body, "select", operate(body, "le", literal(high + 1, x.dtype), x), literal(high, to), result)
    return operate(body, "select", operate(body, "eq", x, x), result, literal(0, to))


def convert(body: Body, x: Operand, to: DType) -> Operand:
    """Between any compute types, and between f32 and halves on a CPU that can."""
    source, target = x.dtype, type_name(to, x.width)

    def instruction(name: str, operand: object = x) -> Operand:
        return body.value(f"{name} {operand} to {target}", to, x.width)

    half = vector_of("bfloat" if to is DType.bf16 else "half", x.width)
    if source is to:
        return x
    if source is DType.f16:
        return instruction("fpext", f"{half} {body.name(f'bitcast {x} to {half}')}")
    if to in (DType.f16, DType.bf16):
        return instruction("bitcast", f"{half} {body.name(f'fptrunc {x} to {half}')}")
    if to is DType.bool:
        return operate(body, "not", operate(body, "eq", x, literal(0, source)))
    if source in FLOATS and to in FLOATS:
        return instruction("fpext" if to.bytes > source.bytes else "fptrunc")
    if to in FLOATS:
        return unscaled(body, instruction("sitofp" if source in SIGNED else "uitofp"))
    if source in FLOATS:
        return convert(body, _saturate(body, x, saturating_step(to)), to)
    if x.type == target:
        return Operand(x.name, to, x.width)
    return instruction("trunc" if to.bytes < source.bytes else "sext" if source in SIGNED else "zext")


def across(body: Body, op: str, x: Operand) -> Operand:
    """Halves the vector until one lane is left, so the order is the same on every CPU."""
    while x.width > 2:
        half = x.width // 2
        x = operate(body, op, *(shuffle(body, x, x, range(start, start + half)) for start in (0, half)))
    return operate(body, op, *(lane_of(body, x, literal(position)) for position in (0, 1)))


def shuffle(body: Body, a: Operand, b: Operand, lanes: range | list[int]) -> Operand:
    positions = ", ".join(f"i32 {position}" for position in lanes)
    return body.value(f"shufflevector {a}, {b}, <{len(lanes)} x i32> <{positions}>", a.dtype, len(lanes))


def lane_of(body: Body, x: Operand, position: Operand) -> Operand:
    return x if x.width == 1 else body.value(f"extractelement {x}, {position}", x.dtype)


def any_lane(body: Body, mask: Operand) -> Operand:
    if mask.width == 1:
        return mask
    return Operand(body.intrinsic(f"vector.reduce.or.{suffix(DType.bool, mask.width)}", "i1", mask), DType.bool)


def first_lane(body: Body, mask: Operand) -> Operand:
    """The position of the first lane that is set. There is one."""
    bits = body.name(f"bitcast {mask} to i{mask.width}")
    word = body.value(f"zext i{mask.width} {bits} to i64", DType.i64)
    return _intrinsic(body, "cttz", word, literal(False, DType.bool))
