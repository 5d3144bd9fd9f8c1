"""The instructions that multiply narrow integers and add up the products."""

from __future__ import annotations

from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Dot
from .instructions import binary, convert, shuffle
from .text import Body, Operand, literal, type_name

_PARTS = {Dot.PAIRS: (DType.i16, DType.i16), Dot.SIGNED_QUADS: (DType.i8, DType.i8)}


def add_dot(body: Body, kind: Dot, left: Operand, right: Operand, total: Operand) -> Operand:
    features, width = body.module.features, total.width
    if kind is Dot.PAIRS and features.widening_multiply:
        return _add_halves(body, left, right, total)
    a, b = (_as(body, x, part) for x, part in zip((left, right), _PARTS.get(kind, (DType.u8, DType.i8)), strict=True))
    if kind is Dot.SMALL_QUADS:
        pairs = Operand(body.intrinsic("x86.avx2.pmadd.ub.sw", type_name(DType.i16, 16), a, b), DType.i16, 16)
        quads = body.intrinsic("x86.avx2.pmadd.wd", total.type, pairs, literal(1, DType.i16, 16))
        return binary(body, "add", total, Operand(quads, DType.i32, width))
    if kind is Dot.OCTETS:
        name = "aarch64.neon.usmmla.v4i32.v16i8"
    elif kind is Dot.SIGNED_QUADS:
        name, a, b = "aarch64.neon.sdot.v4i32.v16i8", b, a  # Only the last operand can be one lane of a register.
    elif features.vnni:
        name = f"x86.avx512.{'vpdpwssd' if kind is Dot.PAIRS else 'vpdpbusd'}.{32 * width}"
    else:
        return binary(body, "add", total, _spelt_out(body, a, b, width))
    return Operand(body.intrinsic(name, total.type, total, a, b), DType.i32, width)


def permute_bytes(body: Body, x: Operand, order: Operand) -> Operand:
    """Only for AVX2."""
    source = _as(body, x, DType.u8)
    result = body.intrinsic("x86.avx2.pshuf.b", source.type, source, _as(body, order, DType.u8))
    return _as(body, Operand(result, DType.u8, source.width), x.dtype)


def _as(body: Body, x: Operand, dtype: DType) -> Operand:
    width = x.width * x.dtype.bytes // dtype.bytes
    return body.value(f"bitcast {x} to {type_name(dtype, width)}", dtype, width)


def _spelt_out(body: Body, a: Operand, b: Operand, width: int) -> Operand:
    """For halves, this is the form that LLVM matches to pmaddwd."""
    sums = binary(body, "mul nsw", *(convert(body, x, DType.i32) for x in (a, b)))
    while sums.width > width:
        sums = binary(body, "add", *(shuffle(body, sums, sums, range(start, sums.width, 2)) for start in (0, 1)))
    return sums


def _add_halves(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    """NEON has no instruction for pairs, but one that widens and accumulates. A tile parts its operands only once."""
    a, b = _as(body, left, DType.i16), _as(body, right, DType.i16)
    multiply = f"{body.module.features.widening_multiply}.v4i32"
    for start in (0, 1):
        halves = shuffle(body, b, b, range(start, 8, 2)), shuffle(body, a, a, [start] * 4)
        total = binary(body, "add", total, Operand(body.intrinsic(multiply, total.type, *halves), DType.i32, 4))
    return total
