"""Matmul and convolution. With no caches to block for, a tile's rows are gathered and then pass every panel."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ...compiler.ir.dtypes import FLOATS, DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point, replaced, unflatten
from ...compiler.ir.primitives import Conv, Elements
from ...compiler.ir.quantized import Quantized
from ...compiler.ir.scalars import Expr, const
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ..cpu.conv import as_matrices, as_pixels
from ..cpu.gemm.bytes import flipped, zero_point_as
from ..cpu.gemm.k_axes import KAxes
from ..cpu.gemm.microkernel import MicroKernel, TileShape
from ..cpu.gemm.packing import ConstantView, as_panels, constant_view
from ..cpu.gemm.panels import Panel, panels_of
from ..cpu.machines import Machine
from ..cpu.matmul import MIN_COLUMNS, reads_data_once
from .patches import gather_run, gather_window
from .results import STAGED, part_of, stage, store_results

_NO_ZERO_POINT = const(0, DType.i32)


@dataclass(frozen=True)
class _Product:
    """For each index into `batch`: [*rows, K] by `right`, which is [*batch, *k_axes, columns] or has no batch.

    `gather` takes a buffer, the left operand in some form, its border, and the indices of the batch and of the row.
    `index` takes those two and a column, and places a result in the group's domain.
    """

    left: Elements
    right: Elements
    k_rank: int
    batch: Shape
    rows: Shape
    gather: Callable[[Buffer, Elements, Expr, Index, Index], None]
    index: Callable[[Index, Index, Dim], Index]

    @property
    def terms(self) -> Dim:
        return d.product(self.right.shape[-1 - self.k_rank : -1])

    def tile_for(self, microkernel: MicroKernel) -> TileShape:
        return microkernel.tiles[-1 if d.product(self.rows) == 1 else 0]


@dataclass(frozen=True)
class _Format:
    """The operands as a micro-kernel reads them. `sums` takes the rows, a batch's index and a panel's number."""

    left: Elements
    border: Expr
    row_length: Dim
    mr: int
    nr: int
    sums: Callable[[list[Buffer], Index, Dim], list[list[Expr]]]


def lower_matmul(group: Group, anchor: Step, machine: Machine) -> bool:
    a, b = group.factors_of(anchor)
    # The other CPUs add these up in another order.
    if anchor.type.dtype.compute in FLOATS and (b.shape[-1].high < MIN_COLUMNS or reads_data_once(group, a, b)):
        return False

    def gather(patch: Buffer, left: Elements, border: Expr, batch: Index, row: Index) -> None:
        gather_run(group.k, machine, patch, left, (*batch, *row))

    rank = len(b.shape) - 2
    product = _Product(a, b, 1, a.shape[:rank], a.shape[rank:-1], gather, lambda batch, row, j: (*batch, *row, j))
    _write(group, machine, product, anchor.type.dtype.compute)
    return True


def lower_conv(group: Group, anchor: Step, machine: Machine) -> bool:
    conv, (x, w) = anchor.primitive, group.factors_of(anchor)
    assert isinstance(conv, Conv)
    features = w.shape[0] // conv.groups

    def place(batch: Index, row: Index, column: Dim) -> Index:
        return tuple(map(operator.add, group.corner, (row[0], batch[0] * features + column, *row[1:])))

    def gather(patch: Buffer, pixels: Elements, border: Expr, batch: Index, row: Index) -> None:
        at = (*replaced(place(batch, row, ZERO), 1), *batch)
        gather_window(group.k, machine, patch, pixels, conv.window, at, border)

    left, right = as_pixels(x, conv.groups), as_matrices(w, conv.groups)
    product = _Product(left, right, len(w.shape) - 1, (dim(conv.groups),), replaced(group.extents, 1), gather, place)
    _write(group, machine, product, anchor.type.dtype.compute)
    return True


def _write(group: Group, machine: Machine, product: _Product, dtype: DType) -> None:
    k, columns, count = group.k, product.right.shape[-1], d.product(product.rows)
    format = _as_bytes(group, machine, product) or _as_plain(group, machine, product, dtype)
    patches = k.scratch("patches", format.left.type.dtype, format.mr * format.row_length)
    staged = k.local("staged", dtype, format.mr * STAGED)
    with k.nest(product.batch) as batch, k.loop(0, d.ceildiv(count, format.mr)) as tile:
        height = part_of(count, format.mr, tile)
        with k.loop(0, height) as row:
            position = unflatten(tile * format.mr + row, product.rows)
            product.gather(k.pointer(patches, row * format.row_length), format.left, format.border, batch, position)
        with k.loop(0, d.ceildiv(columns, STAGED)) as chunk:
            width = part_of(columns, STAGED, chunk)
            with k.loop(0, d.ceildiv(width, format.nr)) as panel:
                rows = [k.pointer(patches, row * format.row_length) for row in range(format.mr)]
                for number, sums in enumerate(format.sums(rows, batch, chunk * (STAGED // format.nr) + panel)):
                    stage(k, staged, number * STAGED + panel * format.nr, sums)
            with k.loop(0, height) as row:
                position = unflatten(tile * format.mr + row, product.rows)
                place = lambda column: product.index(batch, position, chunk * STAGED + column)  # noqa: E731
                store_results(group, machine, staged, row * STAGED, width, place)


def _as_plain(group: Group, machine: Machine, product: _Product, dtype: DType) -> _Format:
    k, microkernel = group.k, machine.microkernel(dtype)
    assert microkernel
    tile, lanes = product.tile_for(microkernel), machine.lanes(dtype) if dtype.bytes == 4 else 1
    panels = panels_of(group, product.right.widened(dtype), tile.vectors * lanes, product.k_rank)
    columns = [vector * lanes + d.lane(lanes) for vector in range(tile.vectors)]

    def sums(rows: list[Buffer], batch: Index, number: Dim) -> list[list[Expr]]:
        block = KAxes((product.terms,), (dim(1),))
        return microkernel.sums(k, rows, block, panels.panel(k, batch, number), columns, None)

    left = Elements(replace(product.left.type, dtype=dtype), product.left.widened(dtype).__getitem__)
    return _Format(left, const(0, dtype), product.terms, tile.mr, tile.vectors * lanes, sums)


def _as_bytes(group: Group, machine: Machine, product: _Product) -> _Format | None:
    """Bytes with one zero point x, by constant bytes with none: sum((a - x) * b) = sum(a * b) - x * sum(b)."""
    k, left, right, microkernel = group.k, product.left, product.right, machine.microkernel(DType.i8)
    if not (microkernel and isinstance(left, Quantized) and isinstance(right, Quantized)):
        return None
    if not (left.is_bytes_less_one_zero_point() and right.is_bytes_less_one_zero_point()):
        return None
    weights = constant_view(group, right.values)
    is_symmetric = zero_point_as(right, DType.i8, point(right.shape)) is _NO_ZERO_POINT
    if weights is None or not is_symmetric or len(right.shape) > product.k_rank + 1:
        return None

    operand, view = weights
    (mr, nr), kr = product.tile_for(microkernel), microkernel.kr
    steps = d.ceildiv(product.terms, kr)
    packed = k.packed(operand, DType.i8, _BytePanels(view, nr, kr))
    left_zero = k.let(zero_point_as(left, DType.i8, point(left.shape)))
    columns = list(d.shape_of(range(nr)))

    def sums(rows: list[Buffer], batch: Index, number: Dim) -> list[list[Expr]]:
        start = k.pointer(packed, number * nr * (steps * kr + DType.i32.bytes))
        raw = microkernel.sums(k, rows, KAxes((steps,), (dim(kr),)), Panel.stored(start, nr * kr), columns, None)
        column_sums = k.buffer_at(start.address(nr * steps * kr), DType.i32)
        excesses = [k.let(left_zero * column_sums[column]) for column in columns]
        return [list(map(operator.sub, totals, excesses)) for totals in raw]

    return _Format(flipped(left.values, DType.i8), left_zero.cast(DType.i8), steps * kr, mr, nr, sums)


@dataclass(frozen=True)
class _BytePanels:
    """A panel is [K / kr, width, kr] signed bytes, and then each column's sum."""

    view: ConstantView
    width: int
    kr: int

    def __call__(self, constant: np.ndarray) -> np.ndarray:
        signed = self.view(constant ^ 0x80 if constant.dtype == np.uint8 else constant).view(np.int8)
        matrix = signed.reshape(-1, signed.shape[-1])
        panels = as_panels(np.pad(matrix, [(0, -len(matrix) % self.kr), (0, 0)]), self.width, 0)
        by_steps = panels.reshape(len(panels), -1, self.kr, self.width).swapaxes(2, 3)
        return np.hstack([by_steps.reshape(len(panels), -1), panels.sum(1, np.int32).view(np.int8)])
