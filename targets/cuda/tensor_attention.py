"""Attention on the tensor cores, in the manner of FlashAttention-2.

A warp keeps 16 queries in registers. The scores of a tile of keys come out as a lane needs them for the left operand
of the product with the values, so they never leave its registers. A lane has parts of two rows, 8 apart.
"""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import exp, maximum
from ...compiler.ir.dims import Dim, DimLike, Index
from ...compiler.ir.dtypes import DType
from ...compiler.kernel.ir import Buffer
from .attention_parts import LOWEST, ZERO, AttentionParts, base_of
from .cores import MMA_BYTES
from .gpus import Gpu
from .key_splits import KeySplits, splits_of_tiles
from .layouts import Swizzled
from .operands import Side
from .staging import Stager
from .statements import WARP, AwaitCopies, CommitCopies, GpuBuilder, Mma, narrowed_pair

# Of the depth, and of the features.
MOST_COLUMNS = 128
_WARPS = 4
_QUERIES, _THREADS = 16 * _WARPS, _WARPS * WARP
_KEY_BYTES = 128
_LANES_IN_A_ROW = 4


def attend_on_tensor_cores(k: GpuBuilder, gpu: Gpu, dtype: DType, parts: AttentionParts) -> None:
    grid, keys = [*parts.heads, d.ceildiv(parts.rows, _QUERIES)], _KEY_BYTES // dtype.bytes
    with (
        splits_of_tiles(gpu, parts, d.product(grid), _QUERIES, keys) as splits,
        k.grid(splits.count * d.product(grid), _THREADS) as (block, thread),
    ):
        split, *head, down = k.locate(block, [splits.count, *grid])
        _Block(k, gpu, dtype, parts, tuple(head), down * _QUERIES, thread).write(splits, split)


class _Block:
    def __init__(
        self, k: GpuBuilder, gpu: Gpu, dtype: DType, parts: AttentionParts, head: Index, top: Dim, thread: Dim
    ) -> None:
        self.k, self.gpu, self.dtype, self.parts = k, gpu, dtype, parts
        self.head, self.top, self.thread = head, top, thread
        self.warp, self.lane = k.locate(thread, [_WARPS, WARP])
        self.keys = _KEY_BYTES // dtype.bytes
        self.steps = int(d.ceildiv(parts.keys.depth * dtype.bytes, MMA_BYTES))
        self.features = int(d.round_up(parts.features, 16))
        self.peaks, self.totals = k.fill("peaks", LOWEST, 2), k.fill("totals", ZERO, 2)
        self.sums = k.fill("sums", ZERO, self.features // 2)

    def _stager(self, side: Side, lines: int, depth: int) -> tuple[Stager, Swizzled]:
        along_depth = side.runs_along_depth(self.parts.heads)
        layout = Swizzled(self.dtype, lines, depth, along_depth or self.dtype.bytes != 2)
        return Stager(self.k, self.gpu, self.thread, layout, side, self.head, along_depth, True), layout

    def write(self, splits: KeySplits, split: Dim) -> None:
        """The queries, then the keys beside the values, and then the results pass through the same shared memory."""
        k, parts, depth = self.k, self.parts, self.steps * MMA_BYTES // self.dtype.bytes
        query_stager, query_layout = self._stager(parts.queries, _QUERIES, depth)
        key_stager, key_layout = self._stager(parts.keys, self.keys, depth)
        value_stager, value_layout = self._stager(parts.values, self.features, self.keys)
        result_size = _QUERIES * (self.features + 4) * DType.f32.bytes // self.dtype.bytes
        shared = k.shared("tiles", self.dtype, max(query_layout.size, key_layout.size + value_layout.size, result_size))
        value_tile = k.pointer(shared, key_layout.size)

        self._bring(query_stager, shared, self.top, 0)
        self._await(0)
        queries = k.local("queries", DType.u32, 4 * self.steps)
        with k.loop(0, self.steps) as step:
            query_layout.load_fragments(k, k.pointer(queries, 4 * step), shared, 16 * self.warp, step, self.lane, True)
        k.barrier()
        with k.loop(*splits.steps(split, self.keys)) as tile:
            first_key = tile * self.keys
            self._bring(key_stager, shared, first_key, 0)
            self._bring(value_stager, value_tile, 0, first_key)
            self._await(1)
            scores = self._products(queries, key_layout, shared)
            self._weigh(scores, first_key)
            self._await(0)
            self._add_values(scores, value_layout, value_tile)
            k.barrier()
        self._finish(k.buffer_at(shared.address(), DType.f32), splits, split)

    def _bring(self, stager: Stager, tile: Buffer, line: DimLike, depth: DimLike) -> None:
        stager.copy(tile, d.dim(line), d.dim(depth))
        if self.gpu.is_ampere_or_later:
            self.k.emit(CommitCopies())

    def _await(self, pending: int) -> None:
        if self.gpu.is_ampere_or_later:
            self.k.emit(AwaitCopies(pending))
        self.k.barrier()

    def _add_pair(self, sums: Buffer, pair: Dim, left: Buffer, right: Buffer) -> None:
        """Two fragments side by side."""
        for half in range(2):
            addresses = sums.address(8 * pair + 4 * half), left.address(), right.address(2 * half)
            self.k.emit(Mma(*addresses, (self.dtype, self.dtype), not self.gpu.is_ampere_or_later))

    def _key_in_eight(self, column: Dim) -> Dim:
        """Whose score a fragment has in that column.

        A lane gets columns 2i and 2i + 1, but a left operand of TF32 has depths i and i + 4. So there the keys are
        read in an order that makes up for it.
        """
        return column // 2 + column % 2 * 4 if self.dtype is DType.f32 else column

    def _products(self, queries: Buffer, layout: Swizzled, tile: Buffer) -> Buffer:
        k = self.k
        products = k.fill("scores", ZERO, self.keys // 2)
        reading = self.lane // 8 * 8 + self._key_in_eight(self.lane % 8)
        with k.nest([self.steps, self.keys // 16]) as (step, pair):
            keys = k.local("keys", DType.u32, 4)
            layout.load_fragments(k, keys, tile, 16 * pair, step, reading, is_left=False)
            self._add_pair(products, pair, k.pointer(queries, 4 * step), keys)
        return products

    def _weigh(self, scores: Buffer, first_key: Dim) -> None:
        """Turns products into weights, and shrinks what has been summed where a row's peak has risen."""
        k, lane, fragments = self.k, self.lane, self.keys // 8
        with k.loop(0, 2) as half:
            row, peak = self.top + 16 * self.warp + 8 * half + lane // 4, k.variable(self.peaks[half], hint="peak")
            with k.nest([fragments, 2]) as (fragment, i):
                at, key = 4 * fragment + 2 * half + i, first_key + 8 * fragment + self._key_in_eight(lane % 4 * 2 + i)
                k.store(scores, at, self.parts.score(self.head, row, key, scores[at]))
                k.assign(peak, maximum(scores[at], peak.value))
            highest = k.across_warp("max", peak.value, _LANES_IN_A_ROW)
            base = k.let(base_of(highest))
            shrink = k.let(exp(self.peaks[half] - base))
            k.store(self.peaks, half, highest)
            k.store(self.totals, half, self.totals[half] * shrink)
            with k.nest([fragments, 2]) as (fragment, i):
                at = 4 * fragment + 2 * half + i
                weight = k.let(exp(scores[at] - base))
                k.store(scores, at, self.parts.for_values(weight))
                k.store(self.totals, half, self.totals[half] + weight)
            shrink = self.parts.for_values(shrink)
            with k.nest([self.features // 8, 2]) as (fragment, i):
                at = 4 * fragment + 2 * half + i
                k.store(self.sums, at, self.sums[at] * shrink)

    def _add_values(self, weights: Buffer, layout: Swizzled, tile: Buffer) -> None:
        k = self.k
        with k.loop(0, _KEY_BYTES // MMA_BYTES) as step:
            left = k.local("weights", DType.u32, 4)
            for word in range(4):
                if self.dtype is DType.f32:
                    k.store(left, word, weights[4 * step + word % 2 * 2 + word // 2].bitcast(DType.u32))
                else:
                    at = 8 * step + 2 * word
                    k.store(left, word, narrowed_pair(self.gpu, self.dtype, weights[at], weights[at + 1]))
            with k.loop(0, self.features // 16) as pair:
                values = k.local("values", DType.u32, 4)
                layout.load_fragments(k, values, tile, 16 * pair, step, self.lane, is_left=False)
                self._add_pair(self.sums, pair, left, values)

    def _finish(self, results: Buffer, splits: KeySplits, split: Dim) -> None:
        """Through shared memory, so that the epilogue is a loop and its accesses coalesce."""
        k, lane, pitch = self.k, self.lane, self.features + 4
        peak_at, total_at = self.features, self.features + 1
        with k.loop(0, 2) as half:
            line, is_first = (16 * self.warp + 8 * half + lane // 4) * pitch, d.equal(lane % 4, 0)
            total = k.across_warp("add", k.let(self.totals[half]), _LANES_IN_A_ROW)
            k.store(results, line + peak_at, self.peaks[half], is_first)
            k.store(results, line + total_at, total, is_first)
            with k.nest([self.features // 8, 2]) as (fragment, i):
                k.store(results, line + 8 * fragment + lane % 4 * 2 + i, self.sums[4 * fragment + 2 * half + i])
        k.barrier()
        with k.loop(self.thread, _QUERIES * self.features, _THREADS) as position:
            row, feature = k.locate(position, [_QUERIES, self.features])
            peak, total, weighted = (results[row * pitch + at] for at in (peak_at, total_at, feature))
            splits.store(self.head, self.top + row, split, feature, peak, total, weighted)
