"""Evaluates an expression over a whole index space with NumPy, for constant folding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from .dims import Atom, Dim, Operation, Shape
from .indexing import point
from .scalars import Computed, Expr, compute
from .terms import Term


class NotConstant(Exception):
    """The value depends on the run, or would fail it."""


_OPERATIONS = {
    "floordiv": np.floor_divide,
    "min": lambda *args: reduce(np.minimum, args),
    "max": lambda *args: reduce(np.maximum, args),
    "broadcast": lambda *args: reduce(lambda a, b: np.where(a == 1, b, a), args),
    "negative": lambda x: x < 0,
    "zero": lambda x: x == 0,
}


def evaluate(body: Expr, shape: Shape, operands: Sequence[np.ndarray]) -> np.ndarray:
    """`body` at every `point(shape)`. An axis that it does not depend on has a stride of 0."""
    extents = [int(extent) for extent in shape]
    grid = np.indices(extents, sparse=True)
    values: dict[Term, np.ndarray] = {i.symbol: axis for i, axis in zip(point(shape), grid, strict=True) if i != 0}
    with np.errstate(all="ignore"):
        return np.broadcast_to(_Evaluation(values, operands, np.array(all(extents))).expr(body), extents)


class _Evaluation:
    """`live` marks the points for which the enclosing `when`s chose this side."""

    def __init__(self, values: dict[Term, np.ndarray], operands: Sequence[np.ndarray], live: np.ndarray) -> None:
        self.values, self.operands, self.live = values, operands, live

    def dim(self, x: Dim) -> np.ndarray:
        terms = (math.prod(map(self.atom, monomial), start=np.array(c, np.int64)) for monomial, c in x.terms)
        return np.asarray(sum(terms), np.int64)

    def atom(self, atom: Atom) -> np.ndarray:
        if atom not in self.values:
            if isinstance(atom, Operation):
                self.values[atom] = np.asarray(_OPERATIONS[atom.kind](*map(self.dim, atom.args)), np.int64)  # type: ignore[operator]
            elif isinstance(atom, Computed):
                self.values[atom] = self.expr(atom.expr)
            else:
                raise NotConstant
        return self.values[atom]

    def expr(self, x: Expr) -> np.ndarray:
        if x not in self.values:
            self.values[x] = np.asarray(self._expr(x), x.dtype.numpy)
        return self.values[x]

    def _expr(self, x: Expr) -> np.ndarray:
        match x.op:
            case "const":
                return np.asarray(x.attr)
            case "index":
                return self.dim(x.dims[0])
            case "read" if self.operands[x.attr].size:
                operand = self.operands[x.attr]
                index = tuple(np.clip(self.dim(i), 0, n - 1) for i, n in zip(x.dims, operand.shape, strict=True))
                return np.asarray(operand[index])
            case "read" | "fault":
                if self.live.any():
                    raise NotConstant
                return np.zeros((), x.dtype.numpy)
            case "when":
                condition = self.expr(x.args[0])
                sides = (self._under(condition).expr(x.args[1]), self._under(~condition).expr(x.args[2]))
                return np.where(condition, *sides)
        return compute(x.op, x.dtype, [self.expr(arg) for arg in x.args])

    def _under(self, condition: np.ndarray) -> _Evaluation:
        return _Evaluation(dict(self.values), self.operands, self.live & condition)
