"""Recognises the operands of a quantized product: bytes, widened and less a zero point."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...compiler.ir.dims import Index
from ...compiler.ir.dtypes import INTEGERS, DType, value_range
from ...compiler.ir.indexing import point
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, const
from ...compiler.ir.substitution import Substitution
from ...compiler.lowering.group import Group
from ...compiler.lowering.storage import linear_parts

_BYTES = DType.u8, DType.i8


def magnitude(x: Elements) -> float:
    """A bound on its integers."""
    return _magnitude(x[point(x.shape)])


def _magnitude(x: Expr) -> float:
    if x.op == "const":
        return abs(int(x.attr))
    if x.op in ("add", "sub", "when") and x.dtype is DType.i32:
        return (max if x.op == "when" else sum)(map(_magnitude, x.args[-2:]))
    narrowest = x.args[0].dtype if x.op == "cast" and x.args[0].dtype in INTEGERS else x.dtype
    return max(map(abs, value_range(narrowest)))


def bytes_of(x: Elements, dtype: DType | None = None) -> Elements:
    """Before they were widened and lost their zero point. Where they are not a `dtype`, the top bit is flipped."""
    # Only the general element is sure to have that form: a particular one may fold to a constant.
    general = point(x.shape)
    (byte,) = _difference(x[general])[0].args
    if dtype is not None and dtype is not byte.dtype:
        byte = (byte.cast(DType.u8) ^ 0x80).cast(dtype)

    def element(index: Index) -> Expr:
        return Substitution(dict(zip(general, index, strict=True))).expr(byte)

    return Elements(replace(x.type, dtype=byte.dtype), element)


def _difference(x: Expr) -> tuple[Expr, ...]:
    return x.args if x.op == "sub" else (x, const(0, x.dtype))


def zero_point_as(x: Expr, dtype: DType) -> Expr:
    """What is taken from the byte in `x`, once its top bit has been flipped where that makes it a `dtype`."""
    wide, zero = _difference(x)
    return zero if wide.args[0].dtype is dtype else zero + (128 if dtype is DType.u8 else -128)


def _is_byte_less(x: Expr, index: Index) -> bool:
    """Whether it is a byte less something that does not depend on `index`."""
    wide, zero = _difference(x)
    is_byte = x.dtype is DType.i32 and wide.op == "cast" and wide.args[0].dtype in _BYTES
    return is_byte and not any(i != 0 and i.symbol in zero.leaves for i in index)


def has_one_zero_point(x: Elements) -> bool:
    """Whether all are bytes less one byte of the same type, which can then stand for padding."""
    index = point(x.shape)
    if not _is_byte_less(element := x[index], index):
        return False
    wide, zero = _difference(element)
    dtype = wide.args[0].dtype
    return zero.cast(dtype).cast(DType.i32) is zero or (zero.op == "cast" and zero.args[0].dtype is dtype)


class ConstantBytes(NamedTuple):
    """A strided view of the group's operand of that `number`."""

    number: int
    start: int
    strides: tuple[int, ...]


def constant_bytes(group: Group, matrix: Elements) -> ConstantBytes | None:
    """If it is those less a zero point that changes only along its last axis."""
    index = point(matrix.shape)
    if not _is_byte_less(element := matrix[index], index[:-1]):
        return None
    (load,) = _difference(element)[0].args
    if load.op != "load" or (number := group.constant_behind(load.attr)) is None:
        return None
    parts = linear_parts(load.dims[0], index)
    if parts is None or any(x.value is None for x in (parts[0], *parts[1], *matrix.shape)):
        return None
    return ConstantBytes(number, int(parts[0]), tuple(map(int, parts[1])))
