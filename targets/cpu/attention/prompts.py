"""Attention for many queries. A block of them gets its scores, their softmax and its result while all are in cache."""

from __future__ import annotations

from dataclasses import replace

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import minimum
from ....compiler.ir.attention import Attention
from ....compiler.ir.dims import ZERO, Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, identity_of
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Group
from ....compiler.lowering.maps import materialise
from ....compiler.lowering.storage import Strided
from ..gemm.formats import plain_schedule
from ..gemm.k_axes import KAxes
from ..gemm.panels import COLUMN, STEP, panels_of
from ..gemm.row_tiles import RowTile, RowTiles, even_parts
from ..gemm.schedule import Schedule
from ..machines import Machine
from .masks import LEAST_PEAK, Masks, may_mask
from .softmax import LANES, exponentiate, inverse, store_scores

_TILES_PER_BLOCK = 4


class Prompt:
    """In float32."""

    def __init__(self, group: Group, attention: Attention, operands: list[Elements], machine: Machine) -> None:
        self._group = group
        self._k = k = group.k
        self._attention = attention
        q, keys, values, *self._extras = operands
        *self._heads, rows, self._depth = q.shape
        self._length, self._features = values.shape[-2:]
        # Both products share the tiles of rows, so only the width can follow the head's.
        self._schedule = self._choose_schedule(machine)
        self._mixing = self._schedule.with_vectors(_vectors_for(self._features, self._schedule))
        stored = Strided.behind(q)
        self._queries = stored if stored and self._can_read(stored) else materialise(k, q)
        self._keys = panels_of(group, keys, self._schedule.nr)
        self._values = panels_of(group, values, self._mixing.nr)
        packed = (self._keys, self._schedule.nr), (self._values, self._mixing.nr)
        self._masks = Masks(k, attention, operands, self._queries, packed) if may_mask(attention, q, keys) else None
        self._pitch = k.bind(d.round_up(self._line_length(), LANES), "pitch")
        self._tiles = RowTiles(k, self._schedule, (rows,))

    def _choose_schedule(self, machine: Machine) -> Schedule:
        return plain_schedule(machine, DType.f32)

    def _can_read(self, queries: Strided) -> bool:
        return True

    def _line_length(self) -> Dim:
        """The room that one query's scores take."""
        return self._keys.count * self._schedule.nr

    def write(self) -> None:
        k, schedule, tiles = self._k, self._schedule, self._tiles
        blocks, block = even_parts(k, tiles.count, _TILES_PER_BLOCK)
        grid = [*self._heads, blocks]
        cycles = block * self._keys.count * schedule.cycles(self._depth + self._features)
        with k.parallel(d.product(grid), cycles) as item:
            *head, which = k.locate(item, grid)
            first_tile = k.bind(which * block)
            end_tile = k.bind(d.minimum((which + 1) * block, tiles.count))
            top = tiles.first_row(first_tile)
            scores = k.private("scores", DType.f32, _TILES_PER_BLOCK * schedule.mr * self._pitch)
            factors = k.local("factors", DType.f32, _TILES_PER_BLOCK * schedule.mr)
            # Each tile's first key, and its number of keys.
            spans = k.local("spans", DType.i64, 2 * _TILES_PER_BLOCK)

            with k.loop(first_tile, end_tile) as number:
                tile = tiles.tile(number, self._queries.buffer, lambda row: self._queries.offset((*head, *row, ZERO)))
                lines = k.pointer(scores, (tile.first - top) * self._pitch)
                span = k.pointer(spans, 2 * (number - first_tile))
                self._weigh(tuple(head), tile, lines, k.pointer(factors, tile.first - top), span)

            with k.loop(0, self._values.count) as panel, k.loop(first_tile, end_tile) as number:
                tile = tiles.tile(number, scores, lambda row: (row[0] - top) * self._pitch)
                span = k.pointer(spans, 2 * (number - first_tile))
                self._mix(tuple(head), tile, panel, k.pointer(factors, tile.first - top), span)

    def _weigh(self, head: Index, tile: RowTile, lines: Buffer, factors: Buffer, span: Buffer) -> None:
        k = self._k
        if self._masks is None:
            self._weigh_keys(head, tile, lines, factors, ZERO, self._length)
            return
        # In a row that is masked whole, every key counts again. That takes a second attempt.
        with k.repeat(2) as attempt:
            start, end = self._masks.unmasked(head, tile.first, tile.height, d.equal(attempt, 0))
            k.store(span, 0, start)
            k.store(span, 1, end - start)
            lowest_peak = self._weigh_keys(head, tile, lines, factors, start, end)
            k.break_if((lowest_peak > LEAST_PEAK) | d.equal(end - start, self._length))

    def _weigh_keys(self, head: Index, tile: RowTile, lines: Buffer, factors: Buffer, start: Dim, end: Dim) -> Expr:
        """Leaves the weights of some keys in `lines`. Returns the lowest of the rows' highest scores."""
        k, attention, width = self._k, self._attention, self._schedule.nr
        self._multiply_keys(head, tile, start // width, d.ceildiv(end, width), lines)
        count = k.bind(d.maximum(end - start, 0), "keys") if self._masks else self._length
        lowest_peak = k.variable(identity_of("min", DType.f32))
        with k.loop(0, tile.height) as number:
            row = (*head, k.bind(tile.first + number))
            line = k.pointer(lines, number * self._pitch + start)
            peak = store_scores(k, line, count, lambda i: attention.score_at((*row, start + i), line[i], self._extras))
            k.store(factors, number, inverse(attention, exponentiate(k, attention, line, count, peak)))
            k.assign(lowest_peak, minimum(lowest_peak.value, peak))
            self._store_weights(k.pointer(lines, number * self._pitch), start, count)
        return lowest_peak.value

    def _multiply_keys(self, head: Index, tile: RowTile, first_panel: Dim, end_panel: Dim, lines: Buffer) -> None:
        k, depth = self._k, KAxes((self._depth,), self._queries.strides[-1:])
        with k.loop(first_panel, end_panel) as panel:
            scores = k.pointer(lines, panel * self._schedule.nr)
            tile.multiply(depth, self._keys.panel(k, head, panel), scores, self._pitch)

    def _store_weights(self, line: Buffer, start: Dim, count: Dim) -> None:
        """Leaves them as `_multiply_values` reads them."""

    def _multiply_values(self, head: Index, tile: RowTile, panel: Dim, start: Dim, count: Dim, result: Buffer) -> None:
        values = self._values.panel(self._k, head, panel)
        values = replace(values, element=values.read(STEP + start, COLUMN))
        tile = replace(tile, starts=[self._k.pointer(row, start) for row in tile.starts])
        tile.multiply(KAxes((count,), (d.dim(1),)), values, result, self._mixing.nr)

    def _mix(self, head: Index, tile: RowTile, panel: Dim, factors: Buffer, span: Buffer) -> None:
        k, width = self._k, self._mixing.nr
        start, count = ZERO, self._length
        if self._masks:
            start, count = (k.position(span[number], self._length + 1) for number in range(2))
        tile = replace(tile, schedule=self._mixing)
        staged = k.local("staged", DType.f32, self._mixing.mr * width)
        self._multiply_values(head, tile, panel, start, count, staged)
        for row, columns, value in tile.results(staged, panel, self._features):
            self._group.store((*head, k.bind(tile.first + row), columns.index), value * factors[row], columns.mask)


def _vectors_for(features: Dim, schedule: Schedule) -> int:
    """The narrowest tile that covers a head in no more panels than the widest."""
    if features.value is None:
        return schedule.vectors
    vectors = d.ceildiv(d.maximum(features, 1), schedule.lanes)
    return int(d.ceildiv(vectors, d.ceildiv(vectors, schedule.vectors)))
