"""Runs code that was written with vectors on a block, with a thread for each lane.

Every thread computes every scalar, so all take the same branches. Threads beyond a vector's width repeat its lanes,
so whatever they load is valid, and only storing has to be kept from them.
"""

from __future__ import annotations

import copy

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim
from ...compiler.ir.scalars import Expr, find, lift, when
from ...compiler.ir.substitution import Substitution
from ...compiler.ir.terms import Term
from ...compiler.kernel import ir
from ...runtime.errors import ModelError
from .statements import WARP, GpuBuilder, Shared


def threads_for(block: ir.Block) -> int:
    """Whole warps for its widest vector, or 1 if it has none."""
    widths = _widths(block)
    return int(d.round_up(max(widths), WARP)) if widths else 1


def across_threads(block: ir.Block, thread: Dim) -> ir.Block:
    return _Lanes(thread, _widths(block)).rewritten(block)


def _widths(block: ir.Block) -> set[int]:
    parts = (part for s in ir.statements(block) for part in s.parts())
    leaves = (leaf for part in parts for leaf in (part.leaves if isinstance(part, Term) else [part]))
    return {getattr(leaf, "width", 1) for leaf in leaves} - {1}


class _Lanes(GpuBuilder):
    def __init__(self, thread: Dim, widths: set[int]) -> None:
        super().__init__("lanes")
        self._thread = thread
        self._scalars: dict[ir.Variable, ir.Variable] = {}
        self._own_lane = Substitution({d.lane(width): thread % width for width in widths}, self._own_variable)

    def rewritten(self, block: ir.Block) -> ir.Block:
        result: ir.Block = []
        with self._inside(result):
            for s in block:
                self._statement(s)
        return result

    def _statement(self, old: ir.Statement) -> None:
        s = copy.copy(old)
        for name, part in vars(old).items():
            if isinstance(part, Expr):
                setattr(s, name, self._own_lane.expr(Substitution(rule=self._across).expr(part)))
            elif isinstance(part, Dim):
                setattr(s, name, self._own_lane.dim(Substitution(rule=self._across).dim(part)))
            elif isinstance(part, ir.Variable):
                setattr(s, name, self._scalar(part))
            elif isinstance(part, list):
                setattr(s, name, self.rewritten(part))
        if isinstance(s, ir.Store) and isinstance(old, ir.Store):
            self._store(s, s.mask * d.less(self._thread, max(old.offset.width, old.mask.width)))
        else:
            self.emit(Shared(s.target, s.size) if isinstance(s, ir.Local) else s)

    def _store(self, s: ir.Store, mask: Dim) -> None:
        """Every lane has read before any writes, and has written before any reads again."""
        mask = self.bind(mask, "stores")
        value, offset = self.let(when(mask, s.value, 0)), s.offset
        if find("load", offset):
            offset = self.bind(when(mask, lift(offset), 0), "place")
        self.barrier()
        self.store(s.buffer, offset, value, mask)
        self.barrier()

    def _scalar(self, variable: ir.Variable) -> ir.Variable:
        if variable.width == 1:
            return variable
        return self._scalars.setdefault(variable, ir.Variable(variable.name, variable.dtype))

    def _own_variable(self, x: Expr) -> Expr | None:
        return self._scalar(x.attr).value if x.op == "variable" else None

    def _across(self, x: Expr) -> Expr | None:
        if x.op != "across":
            return None
        if x.args[0].width > WARP:
            raise ModelError("a kernel combines more lanes than a warp has; compile the model for 'host'")
        return self.across_warp(x.attr, self.let(self._own_lane.expr(x.args[0])), x.args[0].width)
