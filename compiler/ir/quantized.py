"""Integers that stand for real numbers. They stay whole in the IR, so that a template can multiply them as they are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import dims as d
from .dims import Index
from .dtypes import FLOATS, DType
from .indexing import point, replaced
from .primitives import Elements, Mapping
from .scalars import Expr
from .types import TensorType


class Quantized(Elements):
    """(values - zero_point) * scale, or with no scale just the difference. All the parts have its shape.

    Along one axis, `block` neighbours share their scale and their zero point.
    """

    def __init__(
        self, type: TensorType, values: Elements, zero_point: Elements, scale: Elements | None = None, block: int = 1
    ) -> None:
        super().__init__(type, self._real)
        self.values, self.zero_point, self.scale, self.block = values, zero_point, scale, block

    def _real(self, index: Index) -> Expr:
        zero_point = self.zero_point[index]
        exact = self.type.dtype if self.scale is None else DType.f32 if zero_point.dtype in FLOATS else DType.i32
        centred = self.values[index].cast(exact)
        if zero_point.op != "const" or zero_point.attr != 0:
            centred -= zero_point.cast(exact)
        return centred if self.scale is None else centred.cast(DType.f32) * self.scale[index].cast(DType.f32)

    def viewed(self, type: TensorType, source: Callable[[Index], Index]) -> Quantized:
        def moved(part: Elements) -> Elements:
            return part.viewed(replace(type, dtype=part.type.dtype), source)

        return Quantized(type, moved(self.values), moved(self.zero_point), self.scale and moved(self.scale), self.block)

    def widened(self, dtype: DType) -> Quantized:
        return Quantized(replace(self.type, dtype=dtype), self.values, self.zero_point, self.scale, self.block)

    def is_bytes_less_one_zero_point(self, but_for: int | None = None) -> bool:
        """With no scale. The zero point may differ along the axis `but_for`."""
        dtype, index = self.values.type.dtype, point(self.shape)
        if self.scale or dtype not in (DType.u8, DType.i8) or self.zero_point.type.dtype is not dtype:
            return False
        counters = index if but_for is None else replaced(index, but_for % len(index))
        return not any(i != 0 and i.symbol in self.zero_point[index].leaves for i in counters)

    def block_along(self, axis: int) -> int | None:
        """How many neighbours share their scale and their zero point: all, or a block; or None if fewer."""
        extent, index = self.shape[axis].value, point(self.shape)
        if not extent:
            return None
        for size in (extent, self.block):
            inner = d.counter("inner", size)
            at = replaced(index, axis, point((d.ceildiv(extent, size),), "block")[0] * size + inner)
            if not any(inner.symbol in part[at].leaves for part in (self.zero_point, self.scale) if part):
                return size
        return None


@dataclass(frozen=True)
class Centre(Mapping):
    """Integers of a byte at most, less a zero point of their type and shape. That fits 16 bits."""

    def infer(self, values: TensorType, zero_point: TensorType) -> tuple[TensorType]:
        assert values == zero_point and values.dtype.bits <= 8, (values, zero_point)
        return (TensorType(DType.i16, values.shape),)

    def of(self, *operands: Elements) -> Quantized:
        values, zero_point = operands
        return Quantized(*self.infer(values.type, zero_point.type), values, zero_point)


@dataclass(frozen=True)
class Dequantize(Mapping):
    """(values - zero_point) * scale in float32, for integers of so many `bits`.

    The zero point and the scale have the shape of the values, but along `axis` only one element for each `block`.
    """

    bits: int
    block: int = 1
    axis: int = 0

    def has_blocks_along(self, axis: int) -> bool:
        return self.block > 1 and axis == self.axis

    def infer(self, values: TensorType, zero_point: TensorType, scale: TensorType) -> tuple[TensorType]:
        assert values.dtype.bits == self.bits and zero_point.shape == scale.shape, (values, zero_point, scale)
        return (TensorType(DType.f32, values.shape),)

    def of(self, *operands: Elements) -> Quantized:
        def block_of(index: Index) -> Index:
            return index if self.block == 1 else replaced(index, self.axis, index[self.axis] // self.block)

        values, *parameters = operands
        zero_point, scale = (x.viewed(replace(x.type, shape=values.shape), block_of) for x in parameters)
        return Quantized(TensorType(DType.f32, values.shape), values, zero_point, scale, self.block)
