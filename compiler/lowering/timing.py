"""A host program that also times its kernels, and gives the readings as one more output."""

from __future__ import annotations

from enum import IntEnum

from ...runtime.abi import Service
from ..ir import dims as d
from ..ir.dims import Dim
from ..ir.dtypes import DType
from ..ir.fused import Fused
from ..ir.graph import Node, Region
from ..ir.primitives import Generate, Slice
from ..ir.scalars import lift
from ..ir.types import TensorType
from ..routines.tracing import Routine
from .host import Host
from .target import Target


class Reading(IntEnum):
    """The columns of the table, which has a row for each node. START is of its last launch; the rest are totals."""

    START = 0
    NANOSECONDS = 1
    LAUNCHES = 2
    OPERATIONS = 3
    BYTES = 4


class TimingHost(Host):
    def __init__(self, graph: Region, target: Target) -> None:
        super().__init__(graph, target)
        self.timed = [node for node in graph.walk() if isinstance(node.primitive, Fused | Routine)]
        self.table_type = TensorType(DType.i64, d.shape_of([len(self.timed), len(Reading)]))
        self._table = self.k.buffer_at(self._output(len(graph.results), self.table_type), DType.i64)
        with self.k.loop(0, self.table_type.size) as position:
            self.k.store(self._table, position, 0)

    def _node(self, node: Node) -> None:
        if node not in self.timed:
            super()._node(node)
            return
        k, row = self.k, self.timed.index(node) * len(Reading)
        start = k.request(Service.CLOCK)
        super()._node(node)
        k.store(self._table, row + Reading.START, start)
        additions = k.request(Service.CLOCK) - start, lift(1), lift(operations_of(node)), lift(_bytes(node))
        for column, amount in enumerate(additions, Reading.NANOSECONDS):
            k.store(self._table, row + column, self._table[row + column] + amount)


def operations_of(node: Node) -> Dim:
    """Those of its reductions by their definitions, so Winograd can seem to beat the machine."""
    if not isinstance(fused := node.primitive, Fused):
        return d.dim(0)
    types = [*(value.tensor for value in node.inputs), *(step.type for step in fused.steps)]
    return d.total(step.primitive.operations(*(types[n] for n in step.operands)) for step in fused.reductions)  # type: ignore[union-attr]


def _bytes(node: Node) -> Dim:
    """Each operand counts once. One that is only picked from counts for no more than what is picked."""
    sizes = [value.tensor.bytes for value in (*node.inputs, *node.outputs)]
    for step in node.primitive.steps if isinstance(node.primitive, Fused) else ():
        if isinstance(step.primitive, Generate | Slice):
            for number in set(step.operands) & set(range(len(node.inputs))):
                sizes[number] = d.minimum(sizes[number], step.type.bytes)
    return d.total(sizes)
