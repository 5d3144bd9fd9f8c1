"""A fused group bound to a kernel's buffers: what templates and the generic lowering work from."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.dims import ZERO, Dim, DimLike, Index, Shape
from ..ir.fused import Fused, Step
from ..ir.indexing import point
from ..ir.primitives import Elements
from ..ir.scalars import Expr, Substitution, find
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer, Packing, Variable
from .storage import Strided


@dataclass(frozen=True)
class Operand:
    """What a kernel may assume of an operand. It never sees a constant's values, only asks for them packed."""

    type: TensorType
    strides: Shape
    is_constant: bool


class Group:
    """`value` is stored at `offset` for the domain's general point. `results` stand in it for the reductions."""

    def __init__(self, k: KernelBuilder, fused: Fused, operands: tuple[Operand, ...], result_strides: Shape) -> None:
        self.k, self.fused, self._operands = k, fused, operands
        self._buffers = [k.parameter("in", x.type.dtype) for x in operands]
        sources = [
            Strided(buffer, x.type, x.strides).elements for buffer, x in zip(self._buffers, operands, strict=True)
        ]
        result_type = fused.steps[-1].type
        self.destination = Strided(k.parameter("out", result_type.dtype), result_type, result_strides)
        self.results = {
            step: Variable(f"reduced{number}", step.type.dtype.compute).value
            for number, step in enumerate(fused.reductions)
        }
        self._values = fused.values(sources, self.results)
        self.result = self._values[-1]
        self.offset: Dim = self.destination.offset(fused.placement)
        self.value = self.result[fused.placement]

    def operands_of(self, step: Step) -> list[Elements]:
        """The load hooks: reading one of these runs the prologue."""
        return [self._values[number] for number in step.operands]

    def constant(self, step: Step, position: int) -> int | None:
        """The number by which to ask for this operand of the step packed, if it is a constant."""
        number = step.operands[position]
        return number if number < len(self._operands) and self._operands[number].is_constant else None

    def constant_behind(self, buffer: Buffer) -> int | None:
        """Likewise for an operand's buffer."""
        return next((n for n, x in enumerate(self._operands) if x.is_constant and self._buffers[n] is buffer), None)

    def packed(self, number: int, packing: Packing) -> Buffer:
        return self.k.packed(number, self._operands[number].type.dtype, packing)

    def prefetch(self, index: Index) -> None:
        """Asks for the memory that `store` will stream through at `index`: the result's, and a residual's."""
        element = point(self.fused.domain)
        here = Substitution(
            dict(zip(element, index, strict=True)) | {counter: ZERO for counter, _ in self.fused.copies}
        )
        streams = [(load.attr, load.dims[0]) for load in find("load", self.value)]
        for buffer, offset in [(self.destination.buffer, self.offset), *streams]:
            if all(i == 0 or i.symbol in offset.leaves for i in element) and not find("load", offset):
                self.k.prefetch(buffer, here.dim(offset))

    def store(self, index: Index, reduced: Expr, mask: DimLike = 1) -> None:
        """The store hook: runs the epilogue on the anchor's result at `index`."""
        (result,) = self.results.values()
        counters = (*point(self.fused.domain), *(counter for counter, _ in self.fused.copies))
        with self.k.nest([count for _, count in self.fused.copies]) as copy:
            here = Substitution(dict(zip(counters, index + copy, strict=True)), {result: reduced}.get)
            self.k.store(self.destination.buffer, here.dim(self.offset), here.expr(self.value), mask)
