"""The right operand of a product. A constant is packed so that each of its lines is contiguous, and stays narrow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.halves import HALVES
from ...compiler.ir.indexing import flatten, point
from ...compiler.ir.packed import field_at
from ...compiler.ir.primitives import Elements
from ...compiler.ir.quantized import Quantized
from ...compiler.ir.scalars import Expr, find
from ...compiler.lowering.group import Bindings
from ..cpu.gemm.packing import ConstantView, constant_view
from .operands import Bytes, Side
from .runs import run_length
from .statements import RUN_BYTES


@dataclass(frozen=True)
class _Lines:
    """Of `depth` elements of `dtype`, padded with zeros to whole runs. Those of 2 or 4 bits share bytes."""

    view: ConstantView
    depth: int
    dtype: DType

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        lines = self.view(constant).reshape(-1, self.depth)
        bits = self.dtype.bits
        packed = np.zeros((len(lines), _pitch(self.depth, self.dtype)), np.uint8 if bits < 8 else self.dtype.numpy)
        packed[:, : self.depth] = lines.view(np.uint8) & (2**bits - 1) if bits < 8 else lines
        if bits >= 8:
            return packed
        fields = [packed[:, number :: 8 // bits] << number * bits for number in range(8 // bits)]
        return np.asarray(np.bitwise_or.reduce(fields))


@dataclass(frozen=True)
class _LineSums:
    view: ConstantView
    depth: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        return np.asarray(self.view(constant).reshape(-1, self.depth).sum(1, np.int32))


def _pitch(depth: int, dtype: DType) -> int:
    return depth + -depth % (8 * RUN_BYTES // dtype.bits if dtype.bits < 8 else run_length(dtype))


def columns_of(x: Elements) -> Elements:
    """[..., N, K] from [..., K, N]."""

    def swapped(index: Index) -> Index:
        return (*index[:-2], index[-1], index[-2])

    return x.viewed(replace(x.type, shape=swapped(x.shape)), swapped)


def weights_side(bindings: Bindings, x: Elements, batch_rank: int, rounded_to: DType | None = None) -> Side:
    """Of [*batch, line, *depth]. A constant of float32 is stored `rounded_to` that type, if there is one."""
    if isinstance(x, Quantized):
        return _quantized_side(bindings, x, batch_rank)
    side = Side.of(x, batch_rank)
    if (found := constant_view(bindings, x)) is None:
        return side
    stored = bindings.operands[found[0]].type.dtype
    dtype = rounded_to if rounded_to and stored is DType.f32 else stored
    return _packed(bindings, *found, side, batch_rank, dtype)


def _packed(bindings: Bindings, number: int, view: ConstantView, side: Side, batch_rank: int, dtype: DType) -> Side:
    depth = int(side.depth)
    pitch = _pitch(depth, dtype)
    buffer = bindings.k.packed(number, DType.u8 if dtype.bits < 8 else dtype, _Lines(view, depth, dtype))

    def element(batch: Index, line: Dim, position: Dim) -> Expr:
        offset = _line_number(view, batch[:batch_rank], line) * pitch + position
        stored = field_at(buffer.__getitem__, offset, dtype.bits).bitcast(dtype) if dtype.bits < 8 else buffer[offset]
        return stored.cast(dtype.compute)

    return Side(side.extent, d.dim(pitch), element, dtype)


def _line_number(view: ConstantView, batch: Index, line: Dim) -> Dim:
    return flatten((*batch, line), d.shape_of(view.shape[: len(batch) + 1]))


def _quantized_side(bindings: Bindings, x: Quantized, batch_rank: int) -> Side:
    """The integers are packed. Scales and zero points are few, and are read where they lie."""
    values = Side.of(x.values, batch_rank)
    found = constant_view(bindings, x.values) if x.values.type.dtype.bits <= 8 else None
    if found:
        number, view = found
        values = _packed(bindings, number, view, values, batch_rank, x.values.type.dtype)

        def integer(index: Index) -> Expr:
            return values.element(index, index[batch_rank], flatten(index[batch_rank + 1 :], x.shape[batch_rank + 1 :]))

        x = Quantized(x.type, Elements(x.values.type, integer), x.zero_point, x.scale, x.block)
    side = replace(Side.of(x, batch_rank), dtype=_type_of_scales(x), is_quantized=found is not None)
    if not is_bytes_less_a_zero_point(x, range(batch_rank + 1, len(x.shape))):
        return side
    zero_points = Side.of(x.zero_point, batch_rank)
    as_bytes = Bytes(values, lambda batch, line: zero_points.element(batch, line, d.ZERO))
    if found:
        sums = bindings.k.packed(number, DType.i32, _LineSums(view, int(side.depth)))
        as_bytes = replace(as_bytes, sums=lambda batch, line: sums[_line_number(view, batch[:batch_rank], line)])
    return replace(side, bytes=as_bytes)


def _type_of_scales(x: Quantized) -> DType:
    """Where they are stored in half precision, the model means its weights to be."""
    stored = {load.dtype for load in find("load", x.scale[point(x.shape)])} if x.scale else set()
    return stored.pop() if len(stored) == 1 and stored <= HALVES else x.type.dtype


def is_bytes_less_a_zero_point(x: Quantized, axes: Iterable[int]) -> bool:
    """With no scale, and with the same zero point along those axes."""
    index = point(x.shape)
    is_bytes = x.scale is None and x.values.type.dtype in (DType.i8, DType.u8)
    return is_bytes and not any(index[axis].leaves & x.zero_point[index].leaves for axis in axes)
