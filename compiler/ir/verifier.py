"""Checks the invariants that every pass may assume and must keep."""

from __future__ import annotations

from collections import Counter

from .control import If, Loop, Yield
from .dims import Symbol
from .graph import Node, Region, Value, leaves_in
from .terms import Leaf
from .types import TensorType, Type


class InvalidGraph(AssertionError):
    """A fault of the compiler, not of the model."""


def verify(graph: Region) -> None:
    """Values and symbols are defined before their uses, types follow the rules, and use lists are exact."""
    _verify_region(graph, set(), set())
    operands = Counter((value, node) for node in graph.walk() for value in node.inputs)
    values = [value for node in graph.walk() for value in node.outputs]
    values += [value for region in graph.with_nested() for value in region.arguments]
    if operands != Counter((value, user) for value in values for user in value.uses):
        raise InvalidGraph("a use list does not match the operands")


def _verify_region(region: Region, outer_values: set[Value], outer_symbols: set[Leaf]) -> None:
    values, symbols = outer_values | set(region.arguments), set(outer_symbols)
    if [node for node in region.nodes if isinstance(node.primitive, Yield)] != region.nodes[-1:] or not region.nodes:
        raise InvalidGraph("a region must end in its only yield")
    for node in region.nodes:
        name = type(node.primitive).__name__
        if not values.issuperset(node.inputs):
            raise InvalidGraph(f"{name} uses a value before its definition")
        symbols.update(node.primitive.binds)
        mentioned = node.primitive.mentions() | leaves_in([value.type for value in node.outputs])
        if unbound := [x for x in mentioned - symbols if isinstance(x, Symbol) and x.limit is None]:
            raise InvalidGraph(f"{name} uses {unbound[0]} before it is bound")
        if node.primitive.infer(*(value.type for value in node.inputs)) != tuple(x.type for x in node.outputs):
            raise InvalidGraph(f"the results of {name} do not have the types that it infers")
        for inner in node.regions:
            _verify_region(inner, values, symbols)
        if isinstance(node.primitive, If | Loop):
            _verify_flow(node)
        values.update(node.outputs)


def _verify_flow(node: Node) -> None:
    sources = [region.results for region in node.regions]
    if isinstance(node.primitive, Loop):
        sources += [node.inputs, node.regions[0].arguments]
    for values in sources:
        if [_outline(value.type) for value in values] != [_outline(value.type) for value in node.outputs]:
            raise InvalidGraph(f"what flows into {type(node.primitive).__name__} does not fit its results")


def _outline(type: Type) -> object:
    return type.dtype, len(type.shape) if isinstance(type, TensorType) else None
