"""The most memory that a run can take, proved from the bounds of the inputs' extents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import where
from ...compiler.ir.control import Loop
from ...compiler.ir.dims import Dim
from ...compiler.ir.graph import Region
from ...compiler.ir.integers import as_dim
from ...compiler.ir.scalars import lift
from ...compiler.ir.substitution import Substitution
from ...compiler.kernel import ir
from ...compiler.kernel.ir import THREADS
from ...runtime.abi import ALIGNMENT, Service
from .blocks import BLOCK_HEADER_BYTES, power_of_two_from

# A size that can reach this was never given a bound worth having.
_BOUNDLESS = 2**34


class Budget:
    """For up to so many threads. `arena_bytes` is enough for every run, and none takes less than `least_bytes`."""

    def __init__(self, graph: Region, entry: ir.Kernel, ranges: Mapping[Dim, range], threads: int = 1) -> None:
        self.threads = threads
        self._known = {x: _between(x, sizes[0], sizes[-1]) for x, sizes in ranges.items()}
        self._known[THREADS] = _between(THREADS, 1, threads)
        # Besides the block that a statement in a loop makes now, only a carried value can hold one of its earlier ones.
        self._copies_in_loops = 1 + sum(len(node.outputs) for node in graph.walk() if isinstance(node.primitive, Loop))
        self.blocks: dict[ir.Request, int] = {}
        # The most bytes of each buffer of a stream, by its number.
        self.state_buffers: dict[int, int | None] = {}
        self.least_bytes = 0
        total = ALIGNMENT + self._block(entry.body, 1)
        self.arena_bytes = total if total < _BOUNDLESS else None

    def least(self, x: Dim) -> int:
        return max(self._narrow(x).low, 0)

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
            elif isinstance(s, ir.Request) and s.service is Service.SPLICE:
                total += _BOUNDLESS
            elif isinstance(s, ir.Request) and s.service is Service.STATE:
                self._state_request(*map(as_dim, s.arguments))
            total += sum(self._block(x, self._copies_in_loops if isinstance(s, ir.For) else copies) for x in s.blocks)
        return total

    def _state_request(self, numbers: Dim, size: Dim) -> None:
        for number in range(numbers.low, numbers.high + 1):
            sizes = [self.state_buffers.get(number, 0), self.most(size)]
            self.state_buffers[number] = None if None in sizes else max(filter(None, sizes), default=0)

    def _request(self, request: ir.Request) -> int:
        size = self._narrow(d.round_up(d.maximum(as_dim(*request.arguments), 0), ALIGNMENT))
        if request.service is Service.ARENA:
            self.least_bytes += size.low
            return size.high
        self.blocks[request] = size.high
        return size.high + BLOCK_HEADER_BYTES


def round_blocks_to_bounds(budgets: Sequence[Budget]) -> None:
    """Gives each block that the program asks for one size, so that a free one fits again. The fewest threads first."""
    *fewer, most = budgets
    for request, largest in most.blocks.items():
        size = lift(largest)
        for budget in reversed(fewer):
            if budget.blocks[request] != largest:
                size = where(lift(THREADS) <= budget.threads, budget.blocks[request], size)
        request.arguments = (size,)


def round_blocks_to_powers_of_two(budget: Budget) -> None:
    """To the same end, where sizes have no bound."""
    for request in budget.blocks:
        request.arguments = (power_of_two_from(*request.arguments),)


def _between(symbol: Dim, low: int, high: int) -> Dim:
    return d.dim(low) if low >= high else d.symbol(symbol.symbol.name, low, high)
