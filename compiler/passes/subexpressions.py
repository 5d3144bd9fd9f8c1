"""Common subexpressions."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

from ..ir.control import Check, Yield
from ..ir.graph import Node, Region, Value
from .rewriter import rewrite


def share_subexpressions(graph: Region) -> bool:
    # A node can stand in only for those that it dominates: later ones in its region, and those inside them.
    outermost: ChainMap[Hashable, Node] = ChainMap()
    visible = dict.fromkeys(graph.nodes, outermost)
    for node in graph.walk():
        for region in node.regions:
            visible |= dict.fromkeys(region.nodes, visible[node].new_child())

    def earlier_results(node: Node) -> list[Value] | None:
        primitive = node.primitive
        if node.regions or isinstance(primitive, Yield):
            return None
        key = primitive.condition if isinstance(primitive, Check) else (primitive, *node.inputs)
        first = visible[node].setdefault(key, node)
        return None if first is node else first.outputs

    return rewrite(graph, earlier_results)
