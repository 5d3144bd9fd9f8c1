"""Widens weights in the branch or the loop body that reads them.

A kernel can only absorb nodes of its own region. Left outside, a narrow weight would be widened whole in each run.
"""

from __future__ import annotations

from ..ir.builder import append
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Constant, Mapping, Reduction, View
from .epilogues import only_widens
from .rewriter import rewrite

_MAX_STEPS = 8


def sink_widening(graph: Region) -> None:
    homes = {node: region for region in graph.with_nested() for node in region.nodes}
    copies: dict[tuple[Region, Value], Value] = {}

    def within(region: Region, x: Value) -> Value:
        if x.node is None or homes.get(x.node, region) is region or x.made_by(Constant):
            return x
        if (region, x) not in copies:
            copies[region, x] = append(x.node.primitive, *(within(region, operand) for operand in x.operands)).output
        return copies[region, x]

    def sink(node: Node) -> None:
        if homes[node] is not graph and isinstance(node.primitive, Mapping | Reduction):
            for position, x in enumerate(node.inputs):
                if _is_widened_constant(x, _MAX_STEPS):
                    node.set_input(position, within(homes[node], x))

    rewrite(graph, sink)


def _is_widened_constant(x: Value, steps: int) -> bool:
    if x.made_by(Constant):
        return True
    is_cheap = x.node is not None and (isinstance(x.node.primitive, View) or only_widens(x.node))
    return is_cheap and steps > 0 and all(_is_widened_constant(operand, steps - 1) for operand in x.operands)
