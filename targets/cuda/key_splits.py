"""Where queries are too few to fill a GPU, teams share out the keys of each. A second launch joins their parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import exp, fma, maximum
from ...compiler.ir.dims import Dim, DimLike, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import flatten
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.ir import Buffer
from .attention_parts import LOWEST, ZERO, AttentionParts, base_of
from .gpus import Gpu
from .statements import WARP

# A part has its weighted sums after these two.
PEAK, TOTAL, SUMS = range(3)
# Below either, the second launch would cost tiles what the split saves them.
_FEWEST_STEPS_IN_A_SPLIT, _FEWEST_IDLE_SHARES = 4, 4
# Tiles have many queries and few splits, so most of a warp would have no part to join.
_LANES_JOINING_TILES = 8


class KeySplits:
    """`most_parts` bounds the queries times the splits."""

    def __init__(self, parts: AttentionParts, count: Dim, most_parts: DimLike) -> None:
        self._k, self._parts, self.count = parts.k, parts, parts.k.bind(count, "splits")
        self._queries, self._pitch = (*parts.heads, parts.rows), SUMS + parts.features
        self._stored = self._k.scratch("parts", DType.f32, most_parts * self._pitch)

    def steps(self, split: Dim, keys: int) -> tuple[Dim, Dim]:
        """The first of a split's steps of so many keys, and their end."""
        steps = d.ceildiv(self._parts.length, keys)
        return self._k.bind(steps * split // self.count), self._k.bind(steps * (split + 1) // self.count)

    def part(self, head: Index, row: Dim, split: Dim) -> Buffer:
        return self._k.pointer(self._stored, (flatten((*head, row), self._queries) * self.count + split) * self._pitch)

    def join(self, team: int) -> None:
        """So many lanes take each element of the result."""
        k, parts, pitch, width = self._k, self._parts, self._pitch, WARP // team
        grid = [*self._queries, d.ceildiv(parts.features, width)]
        with k.teams(d.product(grid), WARP) as (item, lane):
            *head, row, band = k.locate(item, grid)
            which, member = k.locate(lane, [width, team])
            feature = band * width + which
            sums_at = SUMS + d.minimum(feature, parts.features - 1)
            own = self.part(tuple(head), row, d.ZERO)
            peak, total, weighted = k.variable(LOWEST), k.variable(ZERO), k.variable(ZERO)
            with k.loop(member, self.count, team) as split:
                k.assign(peak, maximum(own[split * pitch + PEAK], peak.value))
            base = k.let(base_of(k.across_warp("max", peak.value, team)))
            with k.loop(member, self.count, team) as split:
                shrink = k.let(exp(own[split * pitch + PEAK] - base))
                k.assign(total, fma(own[split * pitch + TOTAL], shrink, total.value))
                k.assign(weighted, fma(own[split * pitch + sums_at], parts.for_values(shrink), weighted.value))
            result = parts.normalised(*(k.across_warp("add", x.value, team) for x in (weighted, total)))
            with k.branch(d.equal(member, 0)):
                parts.store(tuple(head), row, feature, result)

    def store(self, head: Index, row: Dim, split: Dim, feature: Dim, peak: Expr, total: Expr, weighted: Expr) -> None:
        """A split's part, or the result if it has all the keys. Nothing beyond the edges."""
        k, parts = self._k, self._parts
        for is_whole in k.either(d.equal(self.count, 1)):
            if is_whole:
                parts.store(head, row, feature, parts.normalised(weighted, total))
                continue
            with k.branch(d.less(row, parts.rows) * d.less(feature, parts.features)):
                part = self.part(head, row, split)
                k.store(part, PEAK, peak, d.equal(feature, 0))
                k.store(part, TOTAL, total, d.equal(feature, 0))
                k.store(part, SUMS + feature, weighted)


@contextmanager
def splits_of_tiles(gpu: Gpu, parts: AttentionParts, tiles: Dim, queries: int, keys: int) -> Iterator[KeySplits]:
    """Around the launch of a block for each tile and split. A tile has so many queries, and a step so many keys."""
    room = gpu.multiprocessors // d.maximum(tiles, 1)
    most = d.minimum(room, d.ceildiv(parts.length, keys) // _FEWEST_STEPS_IN_A_SPLIT)
    count = d.maximum(most * d.at_most(_FEWEST_IDLE_SHARES, room), 1)
    splits = KeySplits(parts, count, 0 if count == 1 else gpu.multiprocessors * queries)
    yield splits
    for is_split in parts.k.either(d.less(1, splits.count)):
        if is_split:
            splits.join(_LANES_JOINING_TILES)
