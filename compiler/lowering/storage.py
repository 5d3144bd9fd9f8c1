"""Tensors in buffers."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.dims import ZERO, Dim, Index, Shape
from ..ir.indexing import dot, point
from ..ir.primitives import Elements
from ..ir.types import TensorType
from ..kernel.ir import Buffer


@dataclass(frozen=True)
class Strided:
    buffer: Buffer
    type: TensorType
    strides: Shape
    start: Dim = ZERO

    @staticmethod
    def behind(elements: Elements) -> Strided | None:
        """Where the elements lie, if they are just a strided view of a buffer."""
        index = point(elements.shape)
        load = elements[index]
        if load.op != "load":
            return None
        slopes = [ZERO if i == 0 else load.dims[0].slope(i.symbol) for i in index]
        counters = {i.symbol for i in index if i != 0}
        strides = tuple(slope for slope in slopes if slope is not None and counters.isdisjoint(slope.leaves))
        if len(strides) < len(index):
            return None
        return Strided(load.attr, elements.type, strides, load.dims[0] - dot(index, strides))

    def offset(self, index: Index) -> Dim:
        return self.start + dot(index, self.strides)

    @property
    def elements(self) -> Elements:
        return Elements(self.type, lambda index: self.buffer[self.offset(index)])
