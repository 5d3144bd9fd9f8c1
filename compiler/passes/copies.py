"""Inserts a copy wherever a value must be written to a particular place. Fusion then absorbs most of them."""

from __future__ import annotations

from ..ir.builder import append
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Concat, Mapping, Reduction, Reshape
from ..ir.types import TensorType
from ..routines.tracing import Routine
from .rewriter import rewrite


def insert_copies(graph: Region) -> None:
    """Afterwards each part of a concat, and each tensor that the model gives, is computed for that place alone."""
    end = graph.nodes[-1]
    given: set[Value] = set()

    def needs_copy(node: Node, value: Value) -> bool:
        if node is not end or not isinstance(value.type, TensorType):
            return isinstance(node.primitive, Concat)
        is_computed = value.node is not None and isinstance(value.node.primitive, Mapping | Reduction | Routine)
        is_repeated = value in given
        given.add(value)
        return not is_computed or is_repeated

    def copy_operands(node: Node) -> None:
        for position, value in enumerate(node.inputs):
            if needs_copy(node, value):
                node.set_input(position, append(Reshape(value.shape), value).output)

    rewrite(graph, copy_operands)
