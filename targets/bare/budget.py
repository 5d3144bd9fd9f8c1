"""The most memory that a run can take, proved from the bounds of the inputs' extents."""

from __future__ import annotations

from collections.abc import Mapping

from ...compiler.ir import dims as d
from ...compiler.ir.control import Loop
from ...compiler.ir.dims import Dim
from ...compiler.ir.graph import Region
from ...compiler.ir.integers import as_dim
from ...compiler.ir.scalars import Expr, lift
from ...compiler.ir.substitution import Substitution
from ...compiler.kernel import ir
from ...compiler.kernel.ir import THREADS
from ...runtime.abi import ALIGNMENT, Service
from .services import BLOCK_HEADER_BYTES

# A size that can reach this was never given a bound worth having.
_BOUNDLESS = 2**34


class Budget:
    """Also rounds up the sizes of the program's blocks, so that a spare one fits again."""

    def __init__(self, graph: Region, entry: ir.Kernel, ranges: Mapping[Dim, range]) -> None:
        self._known = {THREADS: d.dim(1)} | {x: _between(x, sizes[0], sizes[-1]) for x, sizes in ranges.items()}
        # Besides the block that a statement in a loop makes now, only a carried value can hold one of its earlier ones.
        self._copies_in_loops = 1 + sum(len(node.outputs) for node in graph.walk() if isinstance(node.primitive, Loop))
        self._blocks: dict[ir.Request, int] = {}
        total = ALIGNMENT + self._block(entry.body, 1)
        self.arena_bytes = total if total < _BOUNDLESS else None
        for request, most in self._blocks.items():
            request.arguments = (lift(most) if self.arena_bytes else _power_of_two_from(*request.arguments),)

    def most(self, x: Dim) -> int | None:
        return high if (high := self._narrow(x).high) < _BOUNDLESS else None

    def _narrow(self, x: Dim) -> Dim:
        return Substitution({leaf: new for leaf, new in self._known.items() if leaf.symbol in x.leaves}).dim(x)

    def _block(self, block: ir.Block, copies: int) -> int:
        total = 0
        for s in block:
            if isinstance(s, ir.Let) and s.target.dim not in self._known:
                value = self._narrow(as_dim(s.value))
                low, high = max(value.low, s.target.low), min(value.high, s.target.high)
                self._known[s.target.dim] = _between(s.target.dim, low, high)
            elif isinstance(s, ir.Request) and s.service in (Service.ARENA, Service.ALLOCATE):
                total += copies * self._request(s)
            total += sum(self._block(x, self._copies_in_loops if isinstance(s, ir.For) else copies) for x in s.blocks)
        return total

    def _request(self, request: ir.Request) -> int:
        most = self._narrow(d.round_up(d.maximum(as_dim(*request.arguments), 0), ALIGNMENT)).high
        if request.service is Service.ARENA:
            return most
        self._blocks[request] = most
        return most + BLOCK_HEADER_BYTES


def _between(symbol: Dim, low: int, high: int) -> Dim:
    return d.dim(low) if low >= high else d.symbol(symbol.symbol.name, low, high)


def _power_of_two_from(size: Expr) -> Expr:
    smeared = size.apply("max", size, 1) - 1
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | (smeared >> shift)
    return smeared + 1
