"""Tensors in buffers."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.dims import ZERO, Dim, Index, Shape
from ..ir.indexing import dot, point
from ..ir.primitives import Elements
from ..ir.scalars import find
from ..ir.types import TensorType
from ..kernel.ir import Buffer


def linear_parts(offset: Dim, index: Index) -> tuple[Dim, Shape] | None:
    """The start and the strides of an offset that is linear in `index`."""
    slopes = [ZERO if i == 0 else offset.slope(i.symbol) for i in index]
    counters = {i.symbol for i in index if i != 0}
    strides = tuple(slope for slope in slopes if slope is not None and counters.isdisjoint(slope.leaves))
    return (offset - dot(index, strides), strides) if len(strides) == len(index) else None


@dataclass(frozen=True)
class Strided:
    buffer: Buffer
    type: TensorType
    strides: Shape
    start: Dim = ZERO

    @staticmethod
    def behind(elements: Elements) -> Strided | None:
        """Where the elements lie, if they are just a strided view of a buffer."""
        stored = Strided.narrow_behind(elements)
        return stored if stored and stored.buffer.dtype.compute is stored.buffer.dtype else None

    @staticmethod
    def narrow_behind(elements: Elements) -> Strided | None:
        """Likewise, where the buffer may be of a type that is only stored, such as float16."""
        index = point(elements.shape)
        load = elements[index]
        if load.op == "cast" and load.args[0].dtype.compute is load.dtype:
            (load,) = load.args
        parts = linear_parts(load.dims[0], index) if load.op == "load" and not find("load", load.dims[0]) else None
        return parts and Strided(load.attr, elements.type, parts[1], parts[0])

    def offset(self, index: Index) -> Dim:
        return self.start + dot(index, self.strides)

    @property
    def elements(self) -> Elements:
        return Elements(self.type, lambda index: self.buffer[self.offset(index)])
