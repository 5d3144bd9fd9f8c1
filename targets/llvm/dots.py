"""Instructions that only some CPUs have, most of which multiply the narrow parts of words and add up the products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ...compiler.ir.dtypes import DType
from .instructions import binary, convert, shuffle
from .text import Body, Operand, type_name, vector_of

_HALF_NAMES = {DType.f16: "half", DType.bf16: "bfloat"}


@dataclass(frozen=True)
class Instruction:
    """`emit` takes the body and the operands. Those of a dot product are the left words, the right, and the sums."""

    name: str
    emit: Callable[..., Operand] = field(repr=False)

    def __str__(self) -> str:
        return self.name


def reinterpreted(body: Body, x: Operand, dtype: DType) -> Operand:
    width = x.width * x.dtype.bytes // dtype.bytes
    return body.value(f"bitcast {x} to {type_name(dtype, width)}", dtype, width)


def intrinsic(name: str, llvm_name: str, a: DType, b: DType, is_swapped: bool = False) -> Instruction:
    """A dot product that LLVM has a name for, in which {bits} stands for the width of a vector."""
    return Instruction(name, _Intrinsic(llvm_name, a, b, is_swapped))


def spelt_out(name: str, a: DType, b: DType) -> Instruction:
    """A dot product of integers in plain arithmetic, which LLVM may match to an instruction."""
    return Instruction(name, _SpeltOut(a, b))


@dataclass(frozen=True)
class _Intrinsic:
    name: str
    a: DType
    b: DType
    is_swapped: bool

    def __call__(self, body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
        factors = [_as_argument(body, left, self.a), _as_argument(body, right, self.b)]
        if self.is_swapped:
            factors.reverse()
        name = self.name.format(bits=32 * total.width)
        return Operand(body.intrinsic(name, total.type, total, *factors), total.dtype, total.width)


def _as_argument(body: Body, words: Operand, dtype: DType) -> tuple[str, str]:
    type = vector_of(_HALF_NAMES.get(dtype) or type_name(dtype), 4 * words.width // dtype.bytes)
    return type, body.name(f"bitcast {words} to {type}")


def _add_halves(body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
    arguments = [_as_argument(body, x, DType.f16) for x in (left, right, total)]
    type, _ = arguments[0]
    sums = body.intrinsic(f"fma.v{2 * total.width}f16", type, *arguments)
    return body.value(f"bitcast {type} {sums} to {total.type}", total.dtype, total.width)


# Each word of the sums is two float16 too.
FMA_OF_HALVES = Instruction("fmla", _add_halves)


@dataclass(frozen=True)
class _SpeltOut:
    a: DType
    b: DType

    def __call__(self, body: Body, left: Operand, right: Operand, total: Operand) -> Operand:
        factors = reinterpreted(body, left, self.a), reinterpreted(body, right, self.b)
        sums = binary(body, "mul nsw", *(convert(body, x, DType.i32) for x in factors))
        while sums.width > total.width:
            sums = binary(body, "add", *(shuffle(body, sums, sums, range(start, sums.width, 2)) for start in (0, 1)))
        return binary(body, "add", total, sums)
