"""A fused group bound to a kernel's buffers: what templates and the generic lowering work from."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import numpy as np

from ..ir.dims import ZERO, Dim, DimLike, Index, Shape, dim
from ..ir.dtypes import DType
from ..ir.fused import Fused, Step
from ..ir.graph import Value
from ..ir.indexing import point
from ..ir.primitives import Constant, Elements, Product
from ..ir.scalars import Expr, find
from ..ir.substitution import Substitution
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer, Packing, Variable
from .storage import Strided

_SAMPLE = 16381
# Facts are rounded up to these, since only operands that compare equal can share a kernel.
_SHARES, _FILTER_STEP = (0.002, 0.01, 0.05, 1.0), 2**17


@dataclass(frozen=True)
class Operand:
    """What a kernel may assume of an operand. It never sees a constant's values, only asks for them packed.

    `large_pairs` is about how often two of its bytes, once centred, sum to more than one holds. It only tunes.
    `largest_filter` is no less than the magnitudes of any one filter's bytes add up to.
    """

    type: TensorType
    strides: Shape
    is_constant: bool
    large_pairs: float = 0
    largest_filter: int = 0

    @staticmethod
    def of(value: Value) -> Operand:
        constant = value.made_by(Constant)
        if constant is None or value.dtype not in (DType.i8, DType.u8):
            return Operand(value.tensor, value.strides, constant is not None)
        return Operand(value.tensor, value.strides, True, _large_pairs(constant.array), _largest_filter(constant.array))


def _large_pairs(weights: np.ndarray) -> float:
    sample = weights.flat[:: weights.size // _SAMPLE + 1].astype(int) - 128 * (weights.dtype == np.uint8)
    large = (abs(sample[1:] + sample[:-1]) > 128).sum()
    return next(share for share in _SHARES if large <= share * sample.size)


def _largest_filter(weights: np.ndarray) -> int:
    largest = np.abs(weights, dtype=np.int16).sum((1, 2, 3)).max(initial=0) if weights.ndim == 4 else 255 * weights.size
    return int(largest + -largest % _FILTER_STEP)


@dataclass(frozen=True)
class Rows:
    """A part of a convolution's result: `count` positions from `first` on its first spatial axis, in one image."""

    image: Dim
    first: Dim
    count: Dim


class Bindings:
    """A kernel's operands, as its first parameters."""

    def __init__(self, k: KernelBuilder, operands: tuple[Operand, ...]) -> None:
        self.k, self.operands = k, operands
        self.sources = [Strided(k.parameter("in", x.type.dtype), x.type, x.strides) for x in operands]

    def constant_behind(self, buffer: Buffer) -> int | None:
        """The number by which to ask for an operand packed, if that is its buffer and it is a constant."""
        constants = (number for number, operand in enumerate(self.operands) if operand.is_constant)
        return next((number for number in constants if self.sources[number].buffer is buffer), None)

    def packed(self, number: int, packing: Packing) -> Buffer:
        return self.k.packed(number, self.operands[number].type.dtype, packing)


class Group(Bindings):
    """`value` is stored at `offset` for the domain's general point. `results` stand in it for the reductions.

    The kernel computes the `extents` of the domain from `corner` on. That is all of it, except in a link.
    """

    def __init__(self, k: KernelBuilder, fused: Fused, operands: tuple[Operand, ...], result_strides: Shape) -> None:
        super().__init__(k, operands)
        result_type = fused.steps[-1].type
        self._elements = [source.elements for source in self.sources]
        self._bind(fused, self._elements, Strided(k.parameter("out", result_type.dtype), result_type, result_strides))

    def _bind(self, fused: Fused, sources: list[Elements], destination: Strided) -> None:
        self.fused, self.destination = fused, destination
        self.corner, self.extents = (ZERO,) * len(fused.domain), fused.domain
        self.results = {
            step: Variable(f"reduced{number}", step.type.dtype.compute).value
            for number, step in enumerate(fused.reductions)
        }
        self._values = fused.values(sources, self.results)
        self.result = self._values[-1]
        self.offset: Dim = destination.offset(fused.placement)
        self.value = self.result[fused.placement]

    def redirect(self, number: int, elements: Elements) -> None:
        """Reads an operand from elsewhere."""
        self._elements[number] = elements
        self._bind(self.fused, self._elements, self.destination)

    def link(self, fused: Fused, received: Strided | None, passed: Strided | None, rows: Rows) -> Group:
        """Some rows of one link of a chain. The first link receives nothing, and the last passes nothing on."""
        link = copy.copy(self)
        link._bind(fused, [*self._elements, (received or self.destination).elements], passed or self.destination)
        link.corner = (rows.image, ZERO, rows.first, *link.corner[3:])
        link.extents = (dim(1), fused.domain[1], rows.count, *fused.domain[3:])
        return link

    def operands_of(self, step: Step) -> list[Elements]:
        """The load hooks: reading one of these runs the prologue."""
        accumulator = step.primitive.accumulator if isinstance(step.primitive, Product) else None
        return [x.widened(accumulator) if accumulator else x for x in self.factors_of(step)]

    def factors_of(self, step: Step) -> list[Elements]:
        """The same in their own types, which may be narrower than a product's accumulator."""
        return [self._values[number] for number in step.operands]

    def constant(self, step: Step, position: int) -> int | None:
        """The number by which to ask for this operand of the step packed, if it is a constant as it is read."""
        number = step.operands[position]
        is_constant = number < len(self.operands) and self.operands[number].is_constant
        return number if is_constant and self.operands[number].type == self.operands_of(step)[position].type else None

    def _at(self, index: Index) -> Substitution:
        firsts = {counter: ZERO for counter, _ in self.fused.copies}
        return Substitution(dict(zip(point(self.fused.domain), index, strict=True)) | firsts)

    def placed(self, index: Index) -> tuple[Dim, Expr]:
        """The offset and the value that `store` would compute."""
        return self._at(index).dim(self.offset), self._at(index).expr(self.value)

    def prefetch(self, index: Index) -> None:
        """Asks for the memory that `store` will stream through at `index`: the result's, and a residual's."""
        counters = {i.symbol for i in point(self.fused.domain) if i != 0}
        streams = [(load.attr, load.dims[0]) for load in find("load", self.value)]
        for buffer, offset in [(self.destination.buffer, self.offset), *streams]:
            if counters <= offset.leaves and not find("load", offset):
                self.k.prefetch(buffer, self._at(index).dim(offset))

    def store(self, index: Index, reduced: Expr, mask: DimLike = 1) -> None:
        """The store hook: runs the epilogue on the anchor's result at `index`."""
        (result,) = self.results.values()
        counters = (*point(self.fused.domain), *(counter for counter, _ in self.fused.copies))
        with self.k.nest([count for _, count in self.fused.copies]) as replica:
            here = Substitution(dict(zip(counters, index + replica, strict=True)), {result: reduced}.get)
            self.k.store(self.destination.buffer, here.dim(self.offset), here.expr(self.value), mask)
