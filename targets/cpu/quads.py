"""Integer products on quads: four bytes travel in a 32-bit word, for CPUs that multiply them as they are.

The instructions know no zero points, so those are taken away afterwards:
sum((a - x) * (b - y)) = sum(a * b) - x * sum(b) - y * sum(a - x).
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import dot, point, replaced
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Dot, Expr, const, when
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from ...compiler.lowering.totals import across
from . import saturation
from .codes import bytes_of, constant_bytes, has_one_zero_point, zero_point_as
from .machines import Machine
from .packing import StridedPanels
from .panels import Panel, Panels
from .rows import PanelProduct, Tile
from .tiles import Depth, Lookahead

_NO_ZERO_POINT = const(0, DType.i32)


@dataclass(frozen=True)
class _QuadPanels:
    """In words. A panel is its weights as signed bytes, and each column's sum. `saturation` adds to both."""

    panels: StridedPanels
    dot: Dot
    is_reordered: bool

    @property
    def run(self) -> int:
        """How many of a column's weights lie together."""
        return 8 if self.dot is Dot.OCTETS else 4

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        weights = self.panels((constant ^ 0x80).view(np.int8) if constant.dtype == np.uint8 else constant)
        weights = np.pad(weights, [(0, 0)] * (weights.ndim - 2) + [(0, -weights.shape[-2] % self.run), (0, 0)])
        weights = weights.reshape(len(weights), -1, self.panels.width)
        sums, corrections = weights.sum(1, np.int32), np.zeros(0, np.int32)
        if self.dot is Dot.SMALL_QUADS:
            weights, selectors, corrections = saturation.made_safe(weights, self.is_reordered)
            sums = np.hstack([sums, selectors])
        runs = np.ascontiguousarray(weights.reshape(len(weights), -1, self.run, self.panels.width).swapaxes(2, 3))
        return np.append(np.hstack([runs.reshape(len(runs), -1).view(np.int32), sums]), corrections)


@dataclass(frozen=True)
class Quads:
    """The left operand is `codes` less `zero`, and the right one is the packed bytes less `right_zeros`.

    Each run of the depth takes `words`.
    """

    k: KernelBuilder
    machine: Machine
    codes: Elements
    zero: Expr
    right: Panels
    right_zeros: Elements
    words: Dim
    packing: _QuadPanels

    @staticmethod
    def of(group: Group, machine: Machine, left: Elements, right: Elements) -> Quads | None:
        """For bytes with one zero point, by one matrix [*depth, columns] of constant bytes with one for each column."""
        kind, weights = machine.byte_dot, constant_bytes(group, right)
        if kind is None or weights is None or not has_one_zero_point(left):
            return None
        (number, start, strides), is_reordered = weights, False
        if kind is Dot.SMALL_QUADS:
            large_pairs, run = group.operands[number].large_pairs, int(right.shape[-2])
            if not saturation.is_worth_correcting(large_pairs, run):
                return None
            is_reordered = saturation.is_worth_reordering(large_pairs, run)
            # The instruction's constant and its intermediate take the registers of one row.
            machine = replace(machine, tile_rows=5, tile_vectors=2)

        width, columns = machine.panel_width(DType.i32), right.shape[-1]
        packing = _QuadPanels(StridedPanels(start, tuple(map(int, right.shape)), strides, 0, width), kind, is_reordered)
        buffer, words = group.k.packed(number, DType.i32, packing), d.round_up(right.shape[-2], packing.run) // 4
        size = d.product(right.shape[:-2]) * words * (width + is_reordered) + width
        panels = Panels(Panel.stored(buffer, width).element, {buffer: size}, d.ceildiv(columns, width), (), ())
        wanted = DType.i8 if kind is Dot.SIGNED_QUADS else DType.u8

        def right_zero(at: Index) -> Expr:
            return zero_point_as(right[(ZERO,) * (len(right.shape) - 1) + at], DType.i8)

        right_zeros = Elements(replace(right.type, shape=(columns,)), right_zero)
        codes, zero = bytes_of(left, wanted), zero_point_as(left[point(left.shape)], wanted)
        return Quads(group.k, machine, codes, zero, panels, right_zeros, words, packing)

    def stored(self, codes: Elements, axis: int) -> Strided:
        """As words along `axis`: in place if they lie so, and else a copy."""
        extent, stored = codes.shape[axis], Strided.behind(codes)
        type = replace(codes.type, dtype=DType.i32, shape=replaced(codes.shape, axis, self.words))

        def word(at: Index) -> Expr:
            parts = (codes[replaced(at, axis, n)].cast(DType.u8).cast(DType.i32) << 8 * n for n in range(int(extent)))
            return functools.reduce(operator.or_, parts)

        if stored is None or extent != 4 * self.words or not _lies_in_words(stored, axis):
            if self.words == 1:  # Vectors then run along another axis.
                return materialise(self.k, Elements(type, word))
            whole = replace(codes.type, shape=replaced(codes.shape, axis, 4 * self.words))
            stored = materialise(self.k, Elements(whole, lambda at: when(d.less(at[axis], extent), codes[at], 0)), axis)
        strides = replaced([stride // 4 for stride in stored.strides], axis, 1)
        return Strided(self.k.buffer_at(stored.buffer.address(stored.start), DType.i32), type, strides)

    def multiplier(self, tile: Tile, depth: Depth) -> PanelProduct:
        k, width, (columns,) = self.k, self.packing.panels.width, self.right_zeros.shape
        is_symmetric = self.right_zeros[point((columns,))] is _NO_ZERO_POINT
        row_sums = None if is_symmetric else self._row_sums(tile, depth)

        def multiply(number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            sums, steps = k.pointer(panel.start, depth.size * width), depth
            if self.packing.is_reordered:
                steps = saturation.Reordered(depth.extents, depth.strides, depth.dot, selectors=k.pointer(sums, width))
            tile.multiply(steps, panel, staged, width, ahead)
            if depth.dot is Dot.SMALL_QUADS:
                saturation.correct(tile, depth, self.right, number, staged)
            if self.zero is _NO_ZERO_POINT and row_sums is None:
                return
            lane, column = d.lane(width), number * width + d.lane(width)
            shared = k.let(self.zero * sums[lane])
            zeros = k.let(when(d.less(column, columns), self.right_zeros[column,], 0)) if row_sums else _NO_ZERO_POINT
            for row in range(len(tile.starts)):
                excess = shared + zeros * row_sums[row] if row_sums else shared
                k.store(staged, row * width + lane, staged[row * width + lane] - excess)

        return multiply

    def _row_sums(self, tile: Tile, depth: Depth) -> Buffer:
        k, lanes = self.k, self.machine.lanes(DType.i32)
        rows = [k.buffer_at(start.address(), self.codes.type.dtype) for start in tile.starts]
        totals = [k.variable(_NO_ZERO_POINT, lanes) for _ in rows]
        # A run that is one word has no axis of its own.
        extents, strides = (*depth.extents, d.dim(1)), (*depth.strides, d.dim(1))
        outer = len(depth.extents) - (depth.strides[-1] == 1)
        with k.nest(extents[:outer]) as position:
            for vector in k.vectors(4 * extents[outer], lanes):
                for row, total in zip(rows, totals, strict=True):
                    code = row[4 * dot(position, strides[:outer]) + vector.index]
                    k.assign(total, total.value + vector.guard(code.cast(DType.i32), 0))
        result, terms = k.local("row_sums", DType.i32, len(rows)), d.product(d.shape_of(self.packing.panels.shape[:-1]))
        for number, total in enumerate(totals):
            k.store(result, number, across("add", total) - self.zero * terms)
        return result


def _lies_in_words(codes: Strided, axis: int) -> bool:
    return codes.strides[axis] == 1 and all(x % 4 == 0 for x in (codes.start, *replaced(codes.strides, axis)))
