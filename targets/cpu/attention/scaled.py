"""Attention for many queries, with both products in scaled int16. The softmax stays float32."""

from __future__ import annotations

import functools
from dataclasses import replace
from operator import mul

from ....compiler.ir import dims as d
from ....compiler.ir.attention import Attention
from ....compiler.ir.dims import Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import when
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Group
from ....compiler.lowering.loops import VIRTUAL_LANES
from ....compiler.lowering.storage import Strided
from ..gemm.panels import Panel, Panels
from ..gemm.row_tiles import RowTile
from ..gemm.rows import convert_tile
from ..gemm.scaled import fast_encoding, scaled_schedule, scales_of
from ..gemm.scaling import Blocks, Int16, scale_columns, scale_row
from ..gemm.schedule import Schedule
from ..machines import Machine
from .prompts import Prompt

# With less, scaling costs what the products save.
_LEAST_DEPTH, _LEAST_LENGTH = 48, 128
# Masked keys are skipped by whole blocks, so these are short.
_BY_KEYS = Int16(most_terms=256)
_CYCLES_PER_VECTOR = 8


def is_worth_scaling(attention: Attention, q: Elements, keys: Elements, machine: Machine) -> bool:
    is_large = q.shape[-1].low >= _LEAST_DEPTH and min(q.shape[-2].high, keys.shape[-1].high) >= _LEAST_LENGTH
    return is_large and fast_encoding(machine, attention.precision) == Int16()


class ScaledPrompt(Prompt):
    def __init__(self, group: Group, attention: Attention, operands: list[Elements], machine: Machine) -> None:
        k, (depth, length) = group.k, operands[1].shape[-2:]
        self._along_depth = Blocks.of(depth)
        along_keys = Blocks.of(length, _BY_KEYS)
        self._along_keys = Blocks(k.bind(along_keys.count, "blocks"), k.bind(along_keys.words, "words"), _BY_KEYS)
        super().__init__(group, attention, operands, machine)
        self._mixing = replace(self._mixing, kc=along_keys.words.high)
        self._scaled_keys = _scaled(k, self._keys, depth, self._along_depth, self._schedule.nr)
        self._scaled_values = _scaled(k, self._values, length, self._along_keys, self._mixing.nr)

    def _choose_schedule(self, machine: Machine) -> Schedule:
        return scaled_schedule(machine, self._along_depth, None)

    def _can_read(self, queries: Strided) -> bool:
        return queries.strides[-1] == 1

    def _line_length(self) -> Dim:
        return d.maximum(super()._line_length(), self._along_keys.terms)

    def _multiply_keys(self, head: Index, tile: RowTile, first_panel: Dim, end_panel: Dim, lines: Buffer) -> None:
        k, blocks, width = self._k, self._along_depth, self._schedule.nr
        rows = convert_tile(tile, self._depth, blocks.terms, blocks.row_words, functools.partial(scale_row, k, blocks))
        with k.loop(first_panel, end_panel) as number:
            panel = self._scaled_keys.panel(k, head, number)
            scales = scales_of(k, blocks.k_axes(), panel.start, width, blocks.encoding)
            scores = k.pointer(lines, number * width)
            replace(tile, starts=rows).multiply(blocks.k_axes(), panel, scores, self._pitch, scales=scales)

    def _covering(self, start: Dim, count: Dim) -> tuple[Dim, Blocks]:
        """The blocks that hold these keys, and the number of the first."""
        k, blocks = self._k, self._along_keys
        if self._masks is None:
            return d.ZERO, blocks
        first = k.bind(start // (2 * blocks.words), "block")
        end = d.ceildiv(start + count, 2 * blocks.words)
        return first, replace(blocks, count=k.bind(d.maximum(end - first, 1), "blocks"))

    def _store_weights(self, line: Buffer, start: Dim, count: Dim) -> None:
        k = self._k
        first, blocks = self._covering(start, count)
        first_key = 2 * blocks.words * first
        for begin, end in (first_key, start), (start + count, first_key + blocks.terms):
            gap = k.pointer(line, begin)
            for lanes in k.vectors(k.bind(d.maximum(end - begin, 0)), VIRTUAL_LANES):
                k.store(gap, lanes.index, 0, lanes.mask)
        weights = k.pointer(line, first_key)
        scale_row(k, blocks, lambda key: weights[key], k.buffer_at(weights.address(), DType.i32))

    def _multiply_values(self, head: Index, tile: RowTile, panel: Dim, start: Dim, count: Dim, result: Buffer) -> None:
        k, width, whole = self._k, self._mixing.nr, self._along_keys
        first, blocks = self._covering(start, count)
        words = self._scaled_values.panel(k, head, panel).start
        values = Panel.stored(k.pointer(words, first * blocks.words * width), width)
        # As if the scales followed the last of these blocks.
        before_scales = k.pointer(words, ((whole.count - blocks.count) * blocks.words + first) * width)
        scales = scales_of(k, blocks.k_axes(), before_scales, width, blocks.encoding)
        rows = [k.buffer_at(row.address(2 * blocks.words * first), DType.i32) for row in tile.starts]
        replace(tile, starts=rows).multiply(blocks.k_axes(), values, result, width, scales=scales)


def _scaled(k: KernelBuilder, panels: Panels, run: Dim, blocks: Blocks, width: int) -> Panels:
    """A copy of panels of floats, each of so many steps."""
    size, grid = blocks.row_words * width, [*panels.distinct, panels.count]
    words = k.scratch("scaled", DType.i32, d.product(grid) * size)
    with k.parallel(d.product(grid), run * d.ceildiv(width, VIRTUAL_LANES) * _CYCLES_PER_VECTOR) as item:
        *matrix, number = k.locate(item, grid)
        floats = panels.panel(k, tuple(map(mul, matrix, panels.repeats)), number)
        read = lambda step: when(d.less(step, run), floats.read(step, d.lane(width)), 0)  # noqa: E731
        scale_columns(k, read, blocks, k.pointer(words, item * size), width)
    return replace(panels, element=Panel.stored(words, width).element, sizes={words: size})
