"""Putting one term in place of another, throughout an expression or a dim."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from . import dims as d
from .dims import Atom, Dim, DimLike, Operation
from .integers import exact_dim
from .scalars import Computed, Expr, make, walk
from .terms import Term

TYPICAL_EXTENT = 64
# Of an image as it enters a CNN.
TYPICAL_SIDE = 384


class Substitution:
    """Replaces atoms, and whatever expressions `rule` answers for, all at once; the rest is rebuilt and simplified.

    `rule` sees an expression after its parts have been replaced.
    """

    def __init__(
        self, atoms: Mapping[Dim, DimLike] | None = None, rule: Callable[[Expr], Expr | None] | None = None
    ) -> None:
        self._done: dict[Term, Any] = {old.atom: d.dim(new) for old, new in (atoms or {}).items() if old.atom}
        self._touched = frozenset().union(*(atom.leaves for atom in self._done))
        self._rule = rule

    def _skips(self, term: Term) -> bool:
        return self._rule is None and self._touched.isdisjoint(term.leaves)

    def dim(self, x: Dim) -> Dim:
        return x if x.value is not None or self._skips(x) else x.map_atoms(self._atom)

    def dims(self, xs: tuple[Dim, ...]) -> tuple[Dim, ...]:
        return tuple(map(self.dim, xs))

    def _atom(self, atom: Atom) -> Dim:
        if atom not in self._done:
            new = atom.dim
            if isinstance(atom, Operation) and (args := self.dims(atom.args)) != atom.args:
                new = d.OPERATIONS[atom.kind](*args)
            elif isinstance(atom, Computed) and (expr := self.expr(atom.expr)) is not atom.expr:
                exact = exact_dim(expr)
                new = Computed.intern(expr, atom.low, atom.high).dim if exact is None else exact
            self._done[atom] = new
        return self._done[atom]  # type: ignore[no-any-return]

    def expr(self, x: Expr) -> Expr:
        if x.op == "const" or self._skips(x):
            return x
        if x not in self._done:
            if x.op == "when" and (condition := self.expr(x.args[0])).op == "const":
                new = self.expr(x.args[1] if condition.attr else x.args[2])
            else:
                new = make(x.op, x.dtype, tuple(map(self.expr, x.args)), self.dims(x.dims), x.attr)
                replacement = self._rule(new) if self._rule and new.op == x.op else None
                new = new if replacement is None else replacement
            self._done[x] = new
        return self._done[x]  # type: ignore[no-any-return]


def estimate(x: Dim, typical: int = TYPICAL_EXTENT) -> int:
    """The value of `x` when unknown extents have a typical size. For choices that affect only speed."""
    unknowns = [term for term in walk(x) if isinstance(term, d.Symbol | Computed)]
    return int(Substitution({atom.dim: min(max(typical, atom.low), atom.high) for atom in unknowns}).dim(x))
