"""Putting one term in place of another, throughout an expression or a dim."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from . import dims as d
from .dims import Atom, Dim, DimLike, Operation, Symbol
from .integers import exact_dim
from .scalars import Computed, Expr, make
from .terms import Term

TYPICAL_EXTENT = 64
# Of an image as it enters a CNN.
TYPICAL_SIDE = 384
# All that templates estimate with.
_TYPICAL_SIZES = (1, 5, TYPICAL_EXTENT, TYPICAL_SIDE)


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
        if x.value is not None or self._skips(x):
            return x
        if x.atom:
            return self._atom(x.atom)
        if (new := self._done.get(x)) is None:
            changes = [self._atom(atom).atom is not atom for atom in x.atoms()]
            new = self._done[x] = x.map_atoms(self._atom) if any(changes) else x
        return new

    def dims(self, xs: tuple[Dim, ...]) -> tuple[Dim, ...]:
        return tuple(map(self.dim, xs))

    def expr(self, x: Expr) -> Expr:
        if x.op == "const" or self._skips(x):
            return x
        if (new := self._done.get(x)) is None:
            new = self._done[x] = self._replace_expr(x)
        return new

    def _atom(self, atom: Atom) -> Dim:
        if (new := self._done.get(atom)) is None:
            new = self._done[atom] = self._replace_atom(atom)
        return new

    def _replace_atom(self, atom: Atom) -> Dim:
        if isinstance(atom, Operation) and (args := self.dims(atom.args)) != atom.args:
            return d.OPERATIONS[atom.kind](*args)
        if isinstance(atom, Computed) and (expr := self.expr(atom.expr)) is not atom.expr:
            exact = exact_dim(expr)
            return Computed.intern(expr, atom.low, atom.high).dim if exact is None else exact
        return atom.dim

    def _replace_expr(self, x: Expr) -> Expr:
        if x.op == "when" and (condition := self.expr(x.args[0])).op == "const":
            return self.expr(x.args[1] if condition.attr else x.args[2])
        new = make(x.op, x.dtype, tuple(map(self.expr, x.args)), self.dims(x.dims), x.attr)
        replacement = self._rule(new) if self._rule and new.op == x.op else None
        return new if replacement is None else replacement


@lru_cache(maxsize=1 << 13)
def estimate(x: Dim, typical: int = TYPICAL_EXTENT) -> int:
    """The value of `x` when unknown extents have a typical size. For choices that affect only speed."""
    return sum(factor * math.prod(_estimate_atom(atom, typical) for atom in atoms) for atoms, factor in x.terms)


@lru_cache(maxsize=1 << 13)
def _estimate_atom(atom: Atom, typical: int) -> int:
    if isinstance(atom, Operation):
        return int(d.OPERATIONS[atom.kind](*(d.dim(estimate(arg, typical)) for arg in atom.args)))
    known = dict(atom.estimates) if isinstance(atom, Symbol) else {}
    return known.get(typical, _clamped(typical, atom))


def _clamped(typical: int, atom: Atom) -> int:
    return min(max(typical, atom.low), atom.high)


def estimates_of(atom: Atom) -> d.Estimates:
    """What a symbol must carry to stand for the atom in every choice. Nothing, if it is like any unknown extent."""
    estimates = ((typical, _estimate_atom(atom, typical)) for typical in _TYPICAL_SIZES)
    return tuple((typical, value) for typical, value in estimates if value != _clamped(typical, atom))
