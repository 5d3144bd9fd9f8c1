"""Which nodes of an ONNX graph are needed, and in what order."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from ...runtime.errors import ModelError
from ..ir.limits import MAX_NESTING, LimitError


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read(node: NodeProto, depth: int = 0) -> set[str]:
    """Its inputs, and what its subgraphs capture."""
    names = set(node.input)
    if node.op_type == "Gradient":  # It names what it differentiates in an attribute.
        names |= {attribute.s.decode(errors="replace") for attribute in node.attribute if attribute.name == "y"}
    for graph in subgraphs(node):
        if depth == MAX_NESTING:
            raise LimitError(f"the model nests subgraphs over {MAX_NESTING} deep; flatten them")
        inside = {value.name for value in graph.output}.union(*(names_read(inner, depth + 1) for inner in graph.node))
        defined = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        names |= inside - defined.union(*(inner.output for inner in graph.node))
    return names - {""}


class Schedule(NamedTuple):
    """`names` are the outputs, and all that the nodes read."""

    order: list[NodeProto]
    names: set[str]


def schedule(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> Schedule:
    """The nodes that the outputs depend on, each after its inputs, and otherwise in the file's order."""
    producers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"{describe(node)} defines {name!r} a second time; give each tensor a name of its own")
            producers[name] = number
    waiting: dict[int, set[int]] = {}
    consumers = defaultdict(list)
    names = set(outputs)
    wanted = [producers[name] for name in names if name in producers]
    while wanted:
        number = wanted.pop()
        if number not in waiting:
            read = names_read(nodes[number])
            names |= read
            waiting[number] = {producers[name] for name in read if name in producers}
            wanted += waiting[number]
            for producer in waiting[number]:
                consumers[producer].append(number)

    ready, order = sorted(number for number in waiting if not waiting[number]), []
    while ready:
        order.append(heapq.heappop(ready))
        for consumer in consumers[order[-1]]:
            waiting[consumer].remove(order[-1])
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(waiting):
        stuck = nodes[min(number for number in waiting if waiting[number])]
        raise ModelError(f"the graph has a cycle, on which {describe(stuck)} waits")
    return Schedule([nodes[number] for number in order], names)


def describe(node: NodeProto) -> str:
    kind = node.op_type if str(node.op_type).isidentifier() else repr(node.op_type)
    return f"{kind} node {node.name or next(filter(None, node.output), '')!r}"
