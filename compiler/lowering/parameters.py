"""Turns what tells one layer from the next into parameters of its kernel, so that the layers share their code."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..ir import dims as d
from ..ir.dims import Atom, Dim, Symbol
from ..ir.dtypes import DType
from ..ir.scalars import Expr, lift, make, walk
from ..ir.substitution import Substitution, estimates_of
from ..ir.terms import Leaf, Term
from ..kernel.ir import THREADS, Kernel, Statement

# What a smaller operation says of its operands, that 2 * (n // 2) <= n for one, may spare a kernel its guards.
_MOST_BULK_KEPT = 24
# A tighter bound than this is worth a kernel of its own.
_VAST = 2**32
_ANY = -(2**63), 2**63 - 1
_ON_DATA = frozenset({"read", "load", "variable", "address", "fault"})


def _is_extent(leaf: Leaf) -> bool:
    return isinstance(leaf, Symbol) and leaf.limit is None and leaf.width == 1


class Parameters(Substitution):
    """Replaces open sizes and the texts of errors by symbols that are named by position.

    The host computes a size that is no plain symbol, so a kernel does not grow with the layers before it.
    `arguments` says what each parameter stands for.
    """

    def __init__(self, is_given: Callable[[Leaf], bool] = _is_extent) -> None:
        super().__init__()
        self._is_given = is_given
        self._texts: dict[str, Symbol] = {}
        self.arguments: dict[Symbol, Expr] = {}

    def _skips(self, term: Term) -> bool:
        return False

    def _replace_atom(self, atom: Atom) -> Dim:
        if self._is_known_to_host(atom):
            estimates = estimates_of(atom)
            if not estimates or isinstance(atom, Symbol) or atom.bulk > _MOST_BULK_KEPT:
                return self.parameter(lift(atom.dim), atom.low, atom.high, estimates).dim
        if isinstance(atom, Symbol) and atom.limit is not None:
            return d.counter(atom.name, self.dim(atom.limit))
        return super()._replace_atom(atom)

    def _replace_expr(self, x: Expr) -> Expr:
        if x.op != "fault":
            return super()._replace_expr(x)
        if x.attr not in self._texts:
            self._texts[x.attr] = self.parameter(make("text", DType.i64, attr=x.attr), *_ANY)
        return make("fault", x.dtype, dims=self.dims(x.dims), attr=self._texts[x.attr])

    def _is_known_to_host(self, atom: Atom) -> bool:
        return THREADS.symbol not in atom.leaves and all(map(self._is_given, atom.leaves)) and not _reads_data(atom)

    def parameter(self, argument: Expr, low: int, high: int, estimates: d.Estimates = ()) -> Symbol:
        low = _ANY[0] if low < -_VAST else low
        high = _ANY[1] if high > _VAST else high
        symbol = d.symbol(f"arg.{len(self.arguments)}", low, high, estimates=estimates).symbol
        self.arguments[symbol] = argument
        return symbol

    def kernel(self, kernel: Kernel) -> Kernel:
        scratch = {buffer: self.dim(size) for buffer, size in kernel.scratch.items()}
        return Kernel(kernel.name, kernel.buffers, self._part(kernel.body), scratch, kernel.packed)

    def _part(self, part: Any) -> Any:
        match part:
            case Expr():
                return self.expr(part)
            case Dim():
                return self.dim(part)
            case Symbol():
                return self.dim(part.dim).symbol
            case list() | tuple():
                return type(part)(map(self._part, part))
            case Statement():
                statement = copy.copy(part)
                vars(statement).update({name: self._part(x) for name, x in vars(part).items()})
                return statement
        return part


@lru_cache(maxsize=1 << 12)
def _reads_data(atom: Atom) -> bool:
    return any(isinstance(term, Expr) and term.op in _ON_DATA for term in walk(atom))
