"""Matmul and convolution as products. A convolution's patches are gathered as its tiles are read, and never stored."""

from __future__ import annotations

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point, unflatten
from ...compiler.ir.primitives import Cast, Conv
from ...compiler.ir.scalars import Expr, const
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...runtime.precision import Precision
from .operands import Lines, Side, packed_side
from .products import THIN, Contraction
from .statements import WARP, GpuBuilder


def matmul_contraction(k: GpuBuilder, group: Group, anchor: Step, precision: Precision) -> Contraction | None:
    a, b = group.operands_of(anchor)
    batch, (depth, columns) = b.shape[:-2], b.shape[-2:]
    rows = a.shape[len(batch) : -1]
    if not _is_worthwhile(anchor, depth, columns):
        return None
    left = Side(d.product(rows), depth, lambda index, row, i: a[*index, *unflatten(row, rows), i], a.type.dtype)
    right = Side(columns, depth, lambda index, column, i: b[*index, i, column], b.type.dtype)
    order = (*range(len(batch)), len(batch) + 1, len(batch))
    if (packed := _packed_weights(k, group, anchor, order, 1, precision)) is not None:
        right = packed_side(packed, batch, columns, depth)

    def store(index: Index, row: Dim, column: Dim, value: Expr) -> None:
        group.store((*index, *k.locate(row, rows), column), value)

    return Contraction(batch, left, right, store, _stores_along(group, -2))


def conv_contraction(k: GpuBuilder, group: Group, anchor: Step, precision: Precision) -> Contraction | None:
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

    left = Side(d.product(positions), d.product(patch), pixel, x.type.dtype)
    right = Side(features, d.product(patch), weight, w.type.dtype)
    order = (0, *range(2, len(w.shape)), 1)
    if (packed := _packed_weights(k, group, anchor, order, len(patch), precision)) is not None:
        right = packed_side(packed, batch, features, d.product(patch))
    return Contraction(batch, left, right, store, _stores_along(group, -1))


def _packed_weights(
    k: GpuBuilder, group: Group, anchor: Step, order: tuple[int, ...], depth_axes: int, precision: Precision
) -> Buffer | None:
    """The right operand in lines, if it is a constant. One that is stored narrow, behind a Cast, stays narrow."""
    number = group.constant(anchor, 1)
    if number is None and anchor.operands[1] >= len(group.operands):
        step = group.fused.steps[anchor.operands[1] - len(group.operands)]
        source = group.constant(step, 0) if isinstance(step.primitive, Cast) else None
        if source is not None and group.operands[source].type.dtype.compute is step.type.dtype:
            number = source
    if number is None:
        return None
    may_be_rounded = precision is Precision.MEDIUM and anchor.type.dtype is DType.f32
    dtype = DType.bf16 if may_be_rounded else group.operands[number].type.dtype
    return k.packed(number, dtype, Lines(order, depth_axes, dtype))


def _is_worthwhile(anchor: Step, depth: Dim, columns: Dim) -> bool:
    """Else a thread for each result does as well."""
    is_trivial = depth.high <= THIN or (depth.high < WARP and columns.high <= THIN)
    return anchor.type.dtype.compute.bytes >= 4 and 0 not in anchor.type.shape and not is_trivial


def _stores_along(group: Group, axis: int) -> bool:
    i = point(group.fused.domain)[axis]
    return i != 0 and group.offset.slope(i.symbol) == 1
