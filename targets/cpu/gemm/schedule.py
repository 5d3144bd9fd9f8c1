"""How one product is blocked on one CPU."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim
from ....compiler.ir.dtypes import FLOATS, DType
from .microkernel import MicroKernel, TileShape

# What a tile of another shape than the best costs. One of a single vector waits for its loads.
_SLOWDOWN, _SLOWDOWN_OF_ONE_VECTOR = 1.1, 1.6
# So many sums at once hide the latency of a multiply-add.
_CHAINS, _WIDEST_PANEL = 8, 64
# The error of a chain of floats can grow in proportion to its length.
_LONGEST_CHAIN, _BLOCK_OF_A_LONG_CHAIN = 8192, 1024


@dataclass(frozen=True)
class Schedule:
    """A tile has `mr` rows of `vectors` vectors. A panel has `nr` columns, which may be those of several tiles.

    `kc` is the steps of a block of K, where each block has scales of its own.
    """

    microkernel: MicroKernel
    lanes: int
    mr: int
    vectors: int
    nr: int
    cache_bytes: int
    kc: int | None = None

    def steps_per_block(self, steps: Dim) -> int | None:
        """The most that one chain takes before it is added to the others. This decides the rounding."""
        if self.kc is None and self.microkernel.accumulator in FLOATS and steps.high > _LONGEST_CHAIN:
            return _BLOCK_OF_A_LONG_CHAIN
        return self.kc

    def vectors_for(self, height: int) -> int:
        """A low tile has registers to spare, and so takes more of a wide panel at once."""
        in_panel = self.nr // self.lanes
        return max(n for n in range(1, in_panel + 1) if in_panel % n == 0 and n * height <= self.mr * self.vectors)

    def cycles(self, steps: Dim) -> Dim:
        """Of one tile's rows by one panel."""
        return steps * (self.mr * self.nr // self.lanes // 2) + 64

    def with_vectors(self, vectors: int) -> Schedule:
        return replace(self, vectors=vectors, nr=vectors * self.lanes)

    def for_one_row(self, columns: Dim) -> Schedule:
        """With panels so wide that a single row has enough sums under way."""
        widest = min(_CHAINS * self.lanes, _WIDEST_PANEL, columns.high)
        return replace(self, nr=self.nr * max(widest // self.nr, 1))


@dataclass(frozen=True, kw_only=True)
class Core:
    """What a product needs to know of a CPU. `cache_bytes` is one core's second level."""

    vector_bytes: int
    cache_bytes: int
    microkernels: tuple[MicroKernel, ...]

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.bytes

    def microkernel(self, b: DType) -> MicroKernel | None:
        """The one for a right operand of this type."""
        return next((x for x in self.microkernels if x.b is b), None)

    def schedule(self, microkernel: MicroKernel, columns: Dim | None = None) -> Schedule:
        """With the tile that covers the columns soonest, padding included."""
        lanes, best = self.lanes(microkernel.accumulator), microkernel.tiles[0]

        def cost(tile: TileShape) -> float:
            assert columns is not None
            padded = int(d.round_up(columns, tile.vectors * lanes))
            if tile == best:
                return padded
            return padded * (_SLOWDOWN_OF_ONE_VECTOR if tile.vectors == 1 else _SLOWDOWN)

        tile = best if columns is None or columns.value is None else min(microkernel.tiles, key=cost)
        return Schedule(microkernel, lanes, tile.mr, tile.vectors, tile.vectors * lanes, self.cache_bytes)
