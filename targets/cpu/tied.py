"""Reads an embedding table from the panels of the matmul that it is tied to."""

from __future__ import annotations

from ...compiler.ir.dims import Index
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr
from ...compiler.ir.tied import Tied
from ...compiler.lowering.group import Group
from .gemm.formats import plain_schedule
from .gemm.packing import ConstantView, PlainPanels
from .machines import Machine


def read_tied_weights(group: Group, machine: Machine) -> None:
    steps = group.fused.steps
    tied = {step.operands[0] for step in steps if isinstance(step.primitive, Tied)}
    # The matmul itself may be among the steps, and must still see a constant.
    for number in sorted(tied - {n for step in steps if not isinstance(step.primitive, Tied) for n in step.operands}):
        group.redirect(number, _from_panels(group, number, machine))


def _from_panels(group: Group, number: int, machine: Machine) -> Elements:
    """Packings that compare equal are stored once."""
    type = group.operands[number].type
    (steps, columns), dtype = map(int, type.shape), type.dtype.compute
    width = plain_schedule(machine, dtype, type.shape[1]).nr
    panels = group.packed(number, PlainPanels(ConstantView(0, (steps, columns), (columns, 1)), width, 0))

    def element(index: Index) -> Expr:
        step, column = index
        return panels[(column // width * steps + step) * width + column % width]

    return Elements(type, element)
