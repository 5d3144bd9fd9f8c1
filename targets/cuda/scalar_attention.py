"""Attention in float32, for a tile of keys at a time.

A warp has a few queries. For the scores each lane takes a key; for the result it takes some features.
"""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import exp, fma, maximum
from ...compiler.ir.dims import Dim, Index, Shape
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import when
from ...compiler.kernel.ir import Buffer
from .attention_parts import LOWEST, ZERO, AttentionParts, base_of
from .gpus import Gpu
from .key_splits import splits_of_tiles
from .operands import Side
from .statements import WARP, GpuBuilder

_WARPS, _QUERIES_PER_WARP, _KEYS = 4, 4, WARP
_QUERIES, _THREADS = _WARPS * _QUERIES_PER_WARP, _WARPS * WARP
# Of the depth, or of the features, in shared memory at once. Wider features take several blocks.
_MOST_COLUMNS = 128


def attend_on_scalar_cores(k: GpuBuilder, gpu: Gpu, parts: AttentionParts) -> None:
    heads, rows, depth, length, features = parts.heads, parts.rows, parts.keys.depth, parts.length, parts.features
    values = Side(length, features, lambda head, key, i: parts.values.element(head, i, key), parts.values.dtype)
    deep, wide = _columns(depth, 4), _columns(features, WARP)
    grid, per_lane = [*heads, d.ceildiv(rows, _QUERIES), d.ceildiv(features, wide)], wide // WARP
    with (
        splits_of_tiles(gpu, parts, d.product(grid), _QUERIES, _KEYS) as splits,
        k.grid(splits.count * d.product(grid), _THREADS) as (block, thread),
    ):
        split, *indices, down, across = k.locate(block, [splits.count, *grid])
        warp, lane = k.locate(thread, [_WARPS, WARP])
        head, top, left, mine = tuple(indices), down * _QUERIES, across * wide, warp * _QUERIES_PER_WARP
        queries = _Stage(k, thread, _QUERIES, deep, parts.queries, heads, head)
        key_tile = _Stage(k, thread, _KEYS, deep, parts.keys, heads, head)
        value_tile = _Stage(k, thread, _KEYS, wide, values, heads, head)
        weights = k.shared("weights", DType.f32, _QUERIES * _KEYS)
        peaks, totals = k.fill("peaks", LOWEST, _QUERIES_PER_WARP), k.fill("totals", ZERO, _QUERIES_PER_WARP)
        sums = k.fill("sums", ZERO, _QUERIES_PER_WARP * per_lane)

        first_step, end = splits.steps(split, _KEYS)
        with k.loop(first_step, end) as step:
            first_key = step * _KEYS
            scores = k.fill("scores", ZERO, _QUERIES_PER_WARP)
            with k.loop(0, depth, deep) as first:
                with k.branch(d.any_of(d.equal(step, first_step), d.less(deep, depth))):
                    queries.load(top, first)
                key_tile.load(first_key, first)
                k.barrier()
                _add_scores(k, scores, queries.line(mine), key_tile.line(lane), deep, queries.pitch)
                k.barrier()
            for i in range(_QUERIES_PER_WARP):
                score = k.let(parts.score(head, top + mine + i, first_key + lane, scores[i]))
                peak = k.let(maximum(k.across_warp("max", score), peaks[i]))
                base = k.let(base_of(peak))
                weight, shrink = k.let(exp(score - base)), k.let(exp(peaks[i] - base))
                k.store(weights, (mine + i) * _KEYS + lane, parts.for_values(weight))
                k.store(peaks, i, peak)
                k.store(totals, i, fma(totals[i], shrink, weight))
                shrink = parts.for_values(shrink)
                for at in range(i * per_lane, (i + 1) * per_lane):
                    k.store(sums, at, sums[at] * shrink)
            value_tile.load(first_key, left)
            k.barrier()
            with k.loop(0, _KEYS) as key, k.nest([_QUERIES_PER_WARP, per_lane]) as (query, j):
                value = value_tile.buffer[key * value_tile.pitch + j * WARP + lane]
                weight = weights[(mine + query) * _KEYS + key]
                k.store(sums, query * per_lane + j, fma(weight, value, sums[query * per_lane + j]))
            k.barrier()

        # Through shared memory, so that the epilogue is a loop.
        for i in range(_QUERIES_PER_WARP):
            k.store(weights, mine + i, peaks[i], d.equal(lane, 0))
            k.store(weights, _QUERIES + mine + i, k.across_warp("add", totals[i]), d.equal(lane, 0))
            for n in range(per_lane):
                k.store(value_tile.buffer, (mine + i) * value_tile.pitch + n * WARP + lane, sums[i * per_lane + n])
        k.barrier()
        with k.nest([_QUERIES_PER_WARP, per_lane]) as (query, j):
            peak, total = weights[mine + query], weights[_QUERIES + mine + query]
            weighted = value_tile.buffer[(mine + query) * value_tile.pitch + j * WARP + lane]
            splits.store(head, top + mine + query, split, left + j * WARP + lane, peak, total, weighted)


def _columns(extent: Dim, multiple: int) -> int:
    if extent.value is None:
        return _MOST_COLUMNS // 2
    return min(int(d.round_up(max(extent.value, 1), multiple)), _MOST_COLUMNS)


class _Stage:
    """A part of a matrix in shared memory, with zeros beyond the matrix's edges."""

    def __init__(
        self, k: GpuBuilder, thread: Dim, lines: int, columns: int, side: Side, heads: Shape, head: Index
    ) -> None:
        self._head, self._along_depth = head, side.runs_along_depth(heads)
        self._k, self._thread, self._shape, self._side = k, thread, [lines, columns], side
        self.pitch = columns + 4 * (columns % 8 == 0)  # An odd number of runs, so that lines start in different banks.
        self.buffer = k.shared("tile", DType.f32, lines * self.pitch)

    def load(self, first_line: Dim, first_column: Dim) -> None:
        k, side, order = self._k, self._side, 1 if self._along_depth else -1
        with k.loop(self._thread, d.product(self._shape), _THREADS) as position:
            i, j = k.locate(position, self._shape[::order])[::order]
            line, column = first_line + i, first_column + j
            is_inside = d.less(line, side.extent) * d.less(column, side.depth)
            k.store(self.buffer, i * self.pitch + j, when(is_inside, side.element(self._head, line, column), ZERO))

    def line(self, number: Dim) -> Buffer:
        return self._k.pointer(self.buffer, number * self.pitch)


def _add_scores(k: GpuBuilder, scores: Buffer, queries: Buffer, key: Buffer, depth: int, pitch: int) -> None:
    with k.loop(0, depth, 4) as first:
        a, b = k.local("a", DType.f32, 4), k.local("b", DType.f32, 4)
        k.move(b, 0, key, first, 4)
        with k.loop(0, _QUERIES_PER_WARP) as query:
            k.move(a, 0, queries, query * pitch + first, 4)
            with k.loop(0, 4) as i:
                k.store(scores, query, fma(a[i], b[i], scores[query]))
