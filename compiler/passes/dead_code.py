"""Dead code."""

from __future__ import annotations

from ..ir.graph import Region, leaves_in
from ..ir.terms import Leaf


def remove_dead_code(graph: Region) -> bool:
    return _sweep(graph, set())


def _sweep(region: Region, needed: set[Leaf]) -> bool:
    """Backwards, gathering the symbols that the nodes kept so far need."""
    kept, changed = [], False
    for node in reversed(region.nodes):
        primitive = node.primitive
        if primitive.has_effect or any(value.uses for value in node.outputs) or not needed.isdisjoint(primitive.binds):
            kept.append(node)
            needed |= primitive.mentions()
            for value in node.inputs:
                needed |= leaves_in(value.type)
            for inner in node.regions:
                changed |= _sweep(inner, needed)
        else:
            node.detach()
            changed = True
    region.nodes = kept[::-1]
    return changed
