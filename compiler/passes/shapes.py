"""Shape inference after import: learns from the checks on the inputs' extents, and types the graph again.

Those checks move to the front, so what they establish holds everywhere after them.
"""

from __future__ import annotations

from ..ir.control import Check
from ..ir.dims import Atom, Dim, Operation, Symbol
from ..ir.graph import Node, Region, substituted
from ..ir.scalars import Expr, walk
from ..ir.substitution import Substitution


class _Facts(Substitution):
    """Equalities, each applied to the result of those before it."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Substitution] = []

    def learn(self, old: Dim, new: Dim) -> None:
        self._steps.append(Substitution({old: new}))

    def dim(self, x: Dim) -> Dim:
        for step in self._steps:
            x = step.dim(x)
        return x

    def expr(self, x: Expr) -> Expr:
        for step in self._steps:
            x = step.expr(x)
        return x


def refine_shapes(graph: Region) -> None:
    entry, *nodes = graph.nodes
    extents, facts = set(entry.primitive.binds), _Facts()
    guards: list[Node] = []
    rest: list[Node] = []
    for node in nodes:
        is_guard = isinstance(node.primitive, Check) and node.primitive.mentions() <= extents
        (guards if is_guard else rest).append(node)
    graph.nodes = [entry, *guards, *rest]

    for node in guards:
        node.primitive = check = substituted(node.primitive, facts)
        assert isinstance(check, Check)
        if equality := _solve(check.condition):
            facts.learn(*equality)
    for node in Region(nodes=[entry, *rest]).walk():
        if node.primitive.mentions():
            node.primitive = substituted(node.primitive, facts)
        for value, type in zip(node.outputs, node.primitive.infer(*(x.type for x in node.inputs)), strict=True):
            value.type = type
        for argument in (argument for region in node.regions for argument in region.arguments):
            argument.type = substituted(argument.type, facts)


def _solve(condition: Dim) -> tuple[Dim, Dim] | None:
    """For `a == b`: an extent, and the constant or simpler extent that can take its place."""
    if not (isinstance(condition.atom, Operation) and condition.atom.kind == "zero"):
        return None
    (difference,) = condition.atom.args
    for atom in sorted(difference.atoms(), key=_intricacy, reverse=True):
        if isinstance(atom, Symbol) or (isinstance(atom, Operation) and atom.kind == "broadcast"):
            for value in (atom.dim - difference, atom.dim + difference):
                is_simpler = value.atom or value.value is not None or isinstance(atom, Operation)
                if is_simpler and value.low >= 0 and atom not in walk(value):
                    return atom.dim, value
    return None


def _intricacy(atom: Atom) -> tuple[int, str, int]:
    """Ties are broken alike in every process."""
    return len(atom.leaves), getattr(atom, "name", ""), atom.key
