"""The kernels of a compilation, the tensors between them, and where in the arena those lie."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...api.summary import InputShapes, Sizes, kernels_in, kind_of
from ...compiler.ir import dims as d
from ...compiler.ir.graph import Node, Region, Value
from ...compiler.ir.primitives import Concat, Constant
from ...compiler.ir.types import TensorType
from ...compiler.lowering.arena import Tenant
from ...compiler.lowering.host import Host
from ...compiler.lowering.target import Target
from ...compiler.lowering.timing import operations_of
from ...runtime.signature import DTYPE_NAMES, Signature
from ..profiling import origins_of


class _PlanningHost(Host):
    """Notes the first and the last kernel for which each tenant of the arena is needed."""

    def __init__(self, graph: Region, target: Target) -> None:
        super().__init__(graph, target)
        self.numbers = {node: number for number, node in enumerate(kernels_in(graph))}
        self.lives: dict[Tenant, list[int]] = {}
        self._now = 0

    def _node(self, node: Node) -> None:
        self._now = first = self.numbers.get(node, self._now)
        settled = len(self.memory.arena.tenants)
        super()._node(node)
        for tenant in self.memory.arena.tenants[settled:]:
            self.lives.setdefault(tenant, [first, first])

    def _release(self, values: list[Value]) -> None:
        for value in values:
            if value in self.places and (tenant := self.places[value].slot):
                self.lives.setdefault(tenant, [self._now, self._now])[1] = self._now
        super()._release(values)


def plan_of(graph: Region, signature: Signature, target: Target, shapes: InputShapes) -> dict[str, Any]:
    """`kernels` are in the order in which they run, and are named by their positions."""
    host = _PlanningHost(graph, target)
    sizes = Sizes(graph, host.write(), shapes)
    inputs = dict(zip(graph.nodes[0].outputs, signature.inputs, strict=True))
    around = dict(_nesting(graph, ()))
    # What a loop or a branch takes, it gives to the arguments of its regions.
    owners = {x: node for node in graph.walk() for region in node.regions for x in region.arguments}

    def sources(values: list[Value]) -> tuple[list[int], list[str]]:
        """The kernels and inputs that they come from, through whatever only passes values on."""
        kernels, names, seen, waiting = set(), [], set(), list(reversed(values))
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            if value in inputs:
                names.append(inputs[value].name)
            elif value.node in host.numbers:
                kernels.add(host.numbers[value.node])
            elif value.node:
                waiting += [*value.node.inputs, *(x for region in value.node.regions for x in region.results)]
            elif value in owners:
                waiting += owners[value].inputs
        return sorted(kernels), names

    results = [(port.name, sources([x])[0]) for port, x in zip(signature.outputs, graph.results, strict=True)]

    def describe(node: Node) -> dict[str, Any]:
        reads, names = sources(node.inputs)
        constants = [x.tensor for x in node.inputs if x.made_by(Constant)]
        return {
            "kind": kind_of(node),
            "nodes": list(origins_of(node)),
            "inside": list(around[node]),
            "reads": reads,
            "inputs": names,
            "outputs": [name for name, makers in results if host.numbers[node] in makers],
            "results": [_type_at(x.tensor, sizes) for x in node.outputs],
            "joined": any(isinstance(user.primitive, Concat) for x in node.outputs for user in x.uses),
            "weight_bytes": sum(sizes.of(type.bytes) or 0 for type in constants),
            "operations": sizes.of(operations_of(node)),
        }

    return {"kernels": list(map(describe, host.numbers)), "tensors": _tensors(host, sizes)}


def _nesting(region: Region, around: tuple[str, ...]) -> Iterator[tuple[Node, tuple[str, ...]]]:
    for node in region.nodes:
        yield node, around
        labels = ["then", "else"] if len(node.regions) == 2 else ["loop"]
        for inner, label in zip(node.regions, labels, strict=False):
            yield from _nesting(inner, (*around, label))


def _type_at(type: TensorType, sizes: Sizes) -> str:
    extents = ("?" if size is None else str(size) for size in map(sizes.of, type.shape))
    return f"{DTYPE_NAMES[type.dtype]}[{', '.join(extents)}]"


def _tensors(host: _PlanningHost, sizes: Sizes) -> list[dict[str, Any]]:
    if not host.lives or not sizes.are_accepted:
        return []
    offsets, _ = host.memory.arena.lay_out(lambda x: d.dim(sizes.of(x) or 0))
    results = {place.slot for place in host.places.values()}
    return [
        {"first": first, "last": last, "offset": int(offsets[tenant]), "bytes": size, "scratch": tenant not in results}
        for tenant, (first, last) in host.lives.items()
        if (size := sizes.of(tenant.size))
    ]
