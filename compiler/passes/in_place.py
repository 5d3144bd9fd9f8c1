"""Lets a loop update a carried tensor where it lies, so that a trip costs only what it changes.

An update may overwrite its operand if it is the last to read it, and the memory has no other name. This runs after
fusion, which moves the reads of views.
"""

from __future__ import annotations

from ..ir import builder
from ..ir.control import Box, If, Loop, Splice, Yield, Zip
from ..ir.fused import Fused
from ..ir.graph import Node, Region, Value
from ..ir.primitives import Concat
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer
from ..routines.meanings import Copy
from ..routines.tracing import Routine, copy, routine
from ..routines.updates import Overwrite, Update

# A loop, and the position of a value that it carries.
_Carried = tuple[Node, int]
# The carried values that a tensor passes through, each with whether the loop must start from a copy.
_Lineage = dict[_Carried, bool]


def update_in_place(graph: Region) -> None:
    updates = [node for node in graph.walk() if isinstance(node.primitive, Update)]
    if not updates:
        return
    ownership = _Ownership(graph)
    copied: set[_Carried] = set()
    for node in updates:
        update = node.primitive
        assert isinstance(update, Update)
        if ownership.is_in_a_loop(node) and (lineage := ownership.lineage(node.inputs[0], node, {})):
            node.primitive = Overwrite(update.in_place, update.types, update.meaning)
            copied |= {carried for carried, needs_copy in lineage.items() if needs_copy}
    for region in graph.with_nested():
        for loop in [node for node in region.nodes if isinstance(node.primitive, Loop)]:
            for position in range(len(loop.inputs)):
                if (loop, position) in copied:
                    _start_from_a_copy(region, loop, position)


def _start_from_a_copy(region: Region, loop: Node, position: int) -> None:
    initial = loop.inputs[position]

    def duplicate(k: KernelBuilder, source: Buffer, result: Buffer) -> None:
        copy(k, source, result, initial.tensor.size)

    added: list[Node] = []
    with builder.at(builder.Cursor(added, loop.origins)):
        loop.set_input(position, routine(duplicate, [initial], [initial.tensor], Copy(initial.tensor.size))[0])
    place = region.nodes.index(loop)
    region.nodes[place:place] = added


class _Ownership:
    def __init__(self, graph: Region) -> None:
        self._positions = {node: position for position, node in enumerate(graph.walk())}
        self._regions = {node: region for region in graph.with_nested() for node in region.nodes}
        self._parents = {region: node for node in self._positions for region in node.regions}
        self._arguments = {x: region for region in self._parents for x in region.arguments}

    def is_in_a_loop(self, node: Node) -> bool:
        return any(isinstance(outer.primitive, Loop) for outer in self._around(node))

    def lineage(self, value: Value, taker: Node, assumed: _Lineage) -> _Lineage | None:
        """None unless `taker` may have the value's memory for its own. What is `assumed` is being proved already."""
        if not self._is_last_use(value, taker):
            return None
        if value.node is None:
            body = self._arguments[value]
            return self._carried(self._parents[body], body.arguments.index(value), assumed)
        position = value.node.outputs.index(value)
        match value.node.primitive:
            case Update() | Overwrite():
                # Its own memory either way; but the loops that it comes from are what makes overwriting pay.
                return self.lineage(value.operands[0], value.node, assumed) or assumed
            case Fused() | Routine() | Concat():
                return assumed
            case Loop():
                return self._carried(value.node, position, assumed)
            case If():
                found: _Lineage | None = assumed
                for branch in value.node.regions:
                    found = None if found is None else self.lineage(branch.results[position], branch.nodes[-1], found)
                return found
        return None

    def _carried(self, loop: Node, position: int, assumed: _Lineage) -> _Lineage | None:
        if (loop, position) in assumed:
            return assumed
        (body,) = loop.regions
        found = self.lineage(body.results[position], body.nodes[-1], assumed | {(loop, position): False})
        if found is None:
            return None
        return self.lineage(loop.inputs[position], loop, found) or found | {(loop, position): True}

    def _is_last_use(self, value: Value, taker: Node) -> bool:
        home = self._regions[value.node] if value.node else self._arguments[value]
        if any(isinstance(outer.primitive, Loop) for outer in self._around(taker, home)):
            return False
        return taker.inputs.count(value) == 1 and all(self._precedes(x, taker) for x in value.uses if x is not taker)

    def _precedes(self, user: Node, taker: Node) -> bool:
        """Whether it has finished with the value by then, if both run."""
        sides = self._around(taker)
        if any(sides.get(outer, side) is not side for outer, side in self._around(user).items()):
            return True
        keeps_it = isinstance(user.primitive, Yield | Loop | Splice | Box | Zip)
        return self._positions[user] < self._positions[taker] and not keeps_it

    def _around(self, node: Node, outermost: Region | None = None) -> dict[Node, Region]:
        """The loops and branches that hold it, each with the region that does."""
        found = {}
        while (region := self._regions[node]) is not outermost and region in self._parents:
            node = self._parents[region]
            found[node] = region
        return found
