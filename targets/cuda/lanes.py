"""A thread has no vectors. Where a kernel was written with them, their lanes become loops over local buffers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, dim
from ...compiler.ir.scalars import Expr, Substitution, make
from ...compiler.kernel import ir


def without_vectors(block: ir.Block) -> ir.Block:
    return _Lanes().block(block)


class _Lanes:
    def __init__(self) -> None:
        self._buffers: dict[ir.Variable, ir.Buffer] = {}
        self._serial = itertools.count()

    def block(self, block: ir.Block) -> ir.Block:
        return [new for old in block for new in self._statement(old)]

    def _statement(self, s: ir.Statement) -> Iterator[ir.Statement]:
        s = copy.copy(s)
        for name, part in vars(s).items():
            if isinstance(part, list):
                setattr(s, name, self.block(part))
            elif isinstance(part, Expr | Dim) and any(getattr(leaf, "width", 1) > 1 for leaf in part.leaves):
                scalar = Substitution(rule=self._across)
                setattr(s, name, scalar.expr(part) if isinstance(part, Expr) else scalar.dim(part))
        match s:
            case ir.Declare(variable, value) if variable.width > 1:
                self._buffers[variable] = buffer = ir.Buffer(variable.name, variable.dtype)
                yield ir.Local(buffer, variable.width)
                yield self._each(variable.width, lambda lane, at: ir.Store(buffer, lane, at.expr(value), dim(1)))
            case ir.Assign(variable, value) if variable.width > 1:
                yield from self._store(self._buffers[variable], d.lane(variable.width), value, dim(1))
            case ir.Store() if max(s.offset.width, s.mask.width) > 1:
                yield from self._store(s.buffer, s.offset, s.value, s.mask)
            case ir.Evaluate(value) if value.width > 1:
                yield self._each(value.width, lambda _, at: ir.Evaluate(at.expr(value)))
            case ir.Prefetch():
                pass
            case _:
                yield s

    def _store(self, buffer: ir.Buffer, offset: Dim, value: Expr, mask: Dim) -> Iterator[ir.Statement]:
        """Every lane is computed before any is stored, since one may read what another overwrites."""
        width, held = max(offset.width, mask.width), ir.Buffer("lanes", value.dtype)
        yield ir.Local(held, width)
        yield self._each(width, lambda lane, at: ir.Store(held, lane, at.expr(value), at.dim(mask)))
        yield self._each(width, lambda lane, at: ir.Store(buffer, at.dim(offset), held[lane], at.dim(mask)))

    def _each(self, width: int, write: Callable[[Dim, Substitution], ir.Statement]) -> ir.For:
        lane = d.counter(f"each{next(self._serial)}", width)
        return ir.For(lane.symbol, dim(0), dim(width), 1, body=[write(lane, self._at(lane, width))])

    def _at(self, lane: Dim, width: int) -> Substitution:
        def element(x: Expr) -> Expr | None:
            return self._buffers[x.attr][lane] if x.op == "variable" and x.width > 1 else None

        return Substitution({d.lane(width): lane}, element)

    def _across(self, x: Expr) -> Expr | None:
        if x.op != "across":
            return None
        (vector,) = x.args
        values = [self._at(dim(lane), vector.width).expr(vector) for lane in range(vector.width)]
        while half := len(values) // 2:
            values = [make(x.attr, x.dtype, pair) for pair in zip(values[:half], values[half:], strict=True)]
        return values[0]
