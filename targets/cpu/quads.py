"""Integer products on quads: four bytes in a 32-bit element, multiplied by AVX2's pmaddubsw.

That instruction adds neighbouring products in 16 bits, and would saturate on a few pairs of weights. Those are found at
compile time and split: one weight stays, and the other is added apart. So the sums are exact.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.indexing import dot, point, replaced, unflatten
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, const, when
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided, linear_parts
from .machines import Machine
from .packing import StridedPanels
from .panels import Panel, Panels
from .rows import Tile
from .tiles import Depth

_LANES, _WIDTH = 8, 16
# Two bytes of 255 by weights that sum to this still fit.
_SAFE_SUM = 128
# A correction is its step, its first column, and one vector of weights.
_CORRECTION = 2 + _LANES


@dataclass(frozen=True)
class _QuadPanels:
    """In words: the panels, each column's sum, where each panel's corrections start, and the corrections."""

    panels: StridedPanels

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        weights = self.panels(constant)
        weights = np.pad(weights, [(0, 0)] * (weights.ndim - 2) + [(0, -weights.shape[-2] % 4), (0, 0)])
        quads = np.ascontiguousarray(weights.reshape(len(weights), -1, 4, _WIDTH).swapaxes(2, 3))
        sums, rest = weights.reshape(len(weights), -1, _WIDTH).sum(1, np.int32), np.zeros_like(quads)
        rest[..., 1::2] = quads[..., 1::2] * (np.abs(quads[..., ::2].astype(np.int16) + quads[..., 1::2]) > _SAFE_SUM)
        vectors = rest.view(np.int32).reshape(len(quads), -1, _WIDTH // _LANES, _LANES)
        panel, step, half = np.nonzero(vectors.any(-1))
        corrections = np.column_stack([step, half * _LANES, vectors[panel, step, half]])
        parts = (quads - rest).view(np.int32), sums, np.searchsorted(panel, range(len(quads) + 1)), corrections
        return np.concatenate([part.ravel() for part in parts], dtype=np.int32)


@dataclass(frozen=True)
class Quads:
    """The left operand is `codes` less `zero`."""

    k: KernelBuilder
    machine: Machine
    codes: Elements
    zero: Expr
    words: Buffer
    right: Panels

    @staticmethod
    def of(group: Group, machine: Machine, left: Elements, right: Elements) -> Quads | None:
        """For bytes with one zero point, by one matrix [*depth, columns] of constant signed bytes with none."""
        index = point(right.shape)
        weight, zero = right[index], _zero_point(left)
        if machine.lanes(DType.i32) != _LANES or zero is None or weight.op != "cast":
            return None
        (load,) = weight.args
        if load.op != "load" or load.dtype is not DType.i8 or (number := group.constant_behind(load.attr)) is None:
            return None
        if group.operands[number].is_often_large:  # There would be too many corrections.
            return None
        parts = linear_parts(load.dims[0], index)
        if parts is None or any(x.value is None for x in (parts[0], *parts[1], *right.shape)):
            return None
        packing = StridedPanels(int(parts[0]), tuple(map(int, right.shape)), tuple(map(int, parts[1])), 0, _WIDTH)
        words = group.k.packed(number, DType.i32, _QuadPanels(packing))
        size = d.product(right.shape[:-2]) * d.ceildiv(right.shape[-2], 4) * _WIDTH
        panels = Panels(Panel.stored(words, _WIDTH).element, {words: size}, d.ceildiv(right.shape[-1], _WIDTH), (), ())

        def code(at: Index) -> Expr:
            (byte,) = _difference(left[at])[0].args
            return byte if byte.dtype is DType.u8 else byte.cast(DType.u8) ^ 0x80

        codes = Elements(replace(left.type, dtype=DType.u8), code)
        # The instruction's constant and its intermediate take the registers of one row.
        return Quads(group.k, replace(machine, tile_rows=5, tile_vectors=2), codes, zero, words, panels)

    def stored(self, codes: Elements, axis: int) -> Strided:
        """As words along `axis`: in place if they lie so, and else a copy."""
        extent, stored = codes.shape[axis], Strided.behind(codes)
        others = () if stored is None else (stored.start, extent, *replaced(stored.strides, axis))
        if stored is None or stored.strides[axis] != 1 or any(x % 4 != 0 for x in others):
            type = replace(codes.type, shape=replaced(codes.shape, axis, d.round_up(extent, 4)))
            stored = materialise(self.k, Elements(type, lambda at: when(d.less(at[axis], extent), codes[at], 0)), axis)
        type = replace(codes.type, dtype=DType.i32, shape=replaced(codes.shape, axis, d.ceildiv(extent, 4)))
        strides = replaced([stride // 4 for stride in stored.strides], axis, 1)
        return Strided(self.k.buffer_at(stored.buffer.address(stored.start), DType.i32), type, strides)

    def mend(self, tile: Tile, depth: Depth, panel: Dim, staged: Buffer) -> None:
        """Adds the weights that were split off, and takes away what the zero point contributed."""
        k, count, lane = self.k, self.right.count, d.lane(_LANES)
        sums = k.pointer(self.words, count * self.right.sizes[self.words])
        starts = k.pointer(sums, count * _WIDTH)
        with k.loop(k.bind(starts[panel]), k.bind(starts[panel + 1])) as number:
            correction = k.pointer(starts, count + 1 + number * _CORRECTION)
            offset = dot(unflatten(k.position(correction[0].cast(DType.i64), depth.size), depth.extents), depth.strides)
            columns, weights = k.pointer(staged, k.bind(correction[1])), k.let(correction[2 + lane])
            for row, start in enumerate(tile.starts):
                k.store(columns, row * _WIDTH + lane, depth.add(columns[row * _WIDTH + lane], start[offset], weights))
        if self.zero is not const(0, DType.i32):
            excess = k.let(self.zero * sums[panel * _WIDTH + d.lane(_WIDTH)])
            for row in range(len(tile.starts)):
                k.store(staged, row * _WIDTH + d.lane(_WIDTH), staged[row * _WIDTH + d.lane(_WIDTH)] - excess)


def _difference(x: Expr) -> tuple[Expr, ...]:
    return x.args if x.op == "sub" else (x, const(0, x.dtype))


def _zero_point(x: Elements) -> Expr | None:
    """If the elements are bytes less one byte of the same type: that one, as it is once they are unsigned."""
    index = point(x.shape)
    wide, zero = _difference(x[index])
    if x.type.dtype is not DType.i32 or wide.op != "cast" or any(i != 0 and i.symbol in zero.leaves for i in index):
        return None
    dtype = wide.args[0].dtype
    is_byte = zero.cast(dtype).cast(DType.i32) is zero or (zero.op == "cast" and zero.args[0].dtype is dtype)
    return (zero if dtype is DType.u8 else zero + 128) if is_byte and dtype in (DType.u8, DType.i8) else None
