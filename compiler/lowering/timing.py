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
from .host import Host, Program


class Reading(IntEnum):
    """The columns of the table, which has a row for each node. START is of its last launch; the rest are totals."""

    START = 0
    NANOSECONDS = 1
    LAUNCHES = 2
    OPERATIONS = 3
    BYTES = 4


def timed_nodes(graph: Region) -> list[Node]:
    return [node for node in graph.walk() if isinstance(node.primitive, Fused | Routine)]


def table_type(graph: Region) -> TensorType:
    return TensorType(DType.i64, d.shape_of([len(timed_nodes(graph)), len(Reading)]))


class TimingHost(Host):
    def write(self) -> Program:
        k, type = self.k, table_type(self._graph)
        self._rows = {node: number * len(Reading) for number, node in enumerate(timed_nodes(self._graph))}
        block = self.memory.obtain(Service.ALLOCATE, type.bytes)
        self._table = k.buffer_at(block, DType.i64)
        with k.loop(0, type.size) as position:
            k.store(self._table, position, 0)
        return super().write()

    def _give_outputs(self) -> None:
        super()._give_outputs()
        type = table_type(self._graph)
        output = self._output(len(self._graph.results), type)
        self.device.write(self.k, self.memory, output, self._table.address(), type.bytes)
        self.k.request(Service.RELEASE, self._table.address())

    def _node(self, node: Node) -> None:
        if node not in self._rows:
            super()._node(node)
            return
        k, row = self.k, self._rows[node]
        start = self.device.clock(k)
        super()._node(node)
        k.store(self._table, row + Reading.START, start)
        additions = self.device.clock(k) - start, lift(1), lift(operations_of(node)), lift(_bytes(node))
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
