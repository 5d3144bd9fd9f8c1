"""Matmul and convolution as products. A convolution's patches are gathered as its tiles are read, and never stored."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point, unflatten
from ...compiler.ir.primitives import Conv
from ...compiler.ir.scalars import Expr, const
from ...compiler.lowering.group import Group
from .operands import Lines, Side, packed_side
from .products import THIN, Product
from .statements import WARP, GpuBuilder


def matmul_product(k: GpuBuilder, group: Group, anchor: Step) -> Product | None:
    a, b = group.operands_of(anchor)
    batch, (depth, columns) = b.shape[:-2], b.shape[-2:]
    rows = a.shape[len(batch) : -1]
    if not _is_worthwhile(anchor, depth, columns):
        return None
    left = Side(d.product(rows), depth, lambda index, row, i: a[*index, *unflatten(row, rows), i])
    right = Side(columns, depth, lambda index, column, i: b[*index, i, column])
    if (number := group.constant(anchor, 1)) is not None:
        order = (*range(len(batch)), len(batch) + 1, len(batch))
        right = packed_side(k.packed(number, b.type.dtype, Lines(order, 1)), batch, columns, depth)

    def store(index: Index, row: Dim, column: Dim, value: Expr) -> None:
        group.store((*index, *k.locate(row, rows), column), value)

    return Product(batch, left, right, a.type.dtype, store, _stores_along(group, -2))


def conv_product(k: GpuBuilder, group: Group, anchor: Step) -> Product | None:
    conv, (x, w) = anchor.primitive, group.operands_of(anchor)
    assert isinstance(conv, Conv)
    window, features, channels = conv.window, w.shape[0] // conv.groups, w.shape[1]
    batch, positions, patch = (dim(conv.groups),), (x.shape[0], *window.extents), (*window.kernel, channels)
    if not _is_worthwhile(anchor, d.product(patch), features):
        return None

    def pixel(index: Index, row: Dim, i: Dim) -> Expr:
        (item, *position), (*tap, channel) = unflatten(row, positions), unflatten(i, patch)
        source = window.source(tuple(position), tuple(tap))
        return window.read(x, item, index[0] * channels + channel, source, const(0, x.type.dtype.compute))

    def weight(index: Index, column: Dim, i: Dim) -> Expr:
        *tap, channel = unflatten(i, patch)
        return w[index[0] * features + column, channel, *tap]

    def store(index: Index, row: Dim, column: Dim, value: Expr) -> None:
        item, *position = k.locate(row, positions)
        group.store((item, index[0] * features + column, *position), value)

    right = Side(features, d.product(patch), weight)
    if (number := group.constant(anchor, 1)) is not None:
        packing = Lines((0, *range(2, len(w.shape)), 1), len(patch))
        right = packed_side(k.packed(number, w.type.dtype, packing), batch, features, d.product(patch))
    left = Side(d.product(positions), d.product(patch), pixel)
    return Product(batch, left, right, x.type.dtype, store, _stores_along(group, -1))


def _is_worthwhile(anchor: Step, depth: Dim, columns: Dim) -> bool:
    """Else a thread for each result does as well."""
    is_trivial = depth.high <= THIN or (depth.high < WARP and columns.high <= THIN)
    return anchor.type.dtype.compute.bytes >= 4 and 0 not in anchor.type.shape and not is_trivial


def _stores_along(group: Group, axis: int) -> bool:
    i = point(group.fused.domain)[axis]
    return i != 0 and group.offset.slope(i.symbol) == 1
