"""Matmul and convolution as products. A convolution's patches are gathered as its tiles are read, and never stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import point, unflatten
from ...compiler.ir.primitives import Conv, Elements, Product
from ...compiler.ir.quantized import Quantized
from ...compiler.ir.scalars import Expr, const
from ...compiler.lowering.group import Group
from ...runtime.precision import Precision
from .operands import Bytes, Side, narrowest_type
from .products import THIN, Contraction
from .statements import WARP, GpuBuilder
from .weights import columns_of, is_bytes_less_a_zero_point, weights_side


def matmul_contraction(k: GpuBuilder, group: Group, anchor: Step) -> Contraction | None:
    a, b = group.operands_of(anchor)
    batch, (depth, columns) = b.shape[:-2], b.shape[-2:]
    rows = a.shape[len(batch) : -1]
    if not _is_worthwhile(anchor, depth, columns):
        return None

    def rows_of(x: Elements) -> Side:
        return Side(d.product(rows), depth, lambda index, row, i: x[*index, *unflatten(row, rows), i], x.type.dtype)

    def store(index: Index, row: Dim, column: Dim, value: Expr) -> None:
        group.store((*index, *k.locate(row, rows), column), value)

    left = replace(rows_of(a), dtype=narrowest_type(group, anchor, 0))
    if isinstance(a, Quantized) and is_bytes_less_a_zero_point(a, [-1]):
        zero_points = rows_of(a.zero_point)
        left = replace(left, bytes=Bytes(rows_of(a.values), lambda index, row: zero_points.element(index, row, d.ZERO)))
    right = _right_side(group, anchor, columns_of, len(batch))
    return Contraction(batch, left, right, store, _stores_along(group, -2))


def conv_contraction(k: GpuBuilder, group: Group, anchor: Step) -> Contraction | None:
    conv, (x, w) = anchor.primitive, group.operands_of(anchor)
    assert isinstance(conv, Conv)
    window, features, channels = conv.window, w.shape[0] // conv.groups, w.shape[1]
    batch, positions, patch = (dim(conv.groups),), (x.shape[0], *window.extents), (*window.kernel, channels)
    if not _is_worthwhile(anchor, d.product(patch), features):
        return None

    def patches_of(image: Elements, padding: Expr) -> Side:
        def pixel(index: Index, row: Dim, i: Dim) -> Expr:
            (item, *position), (*tap, channel) = unflatten(row, positions), unflatten(i, patch)
            source = window.source(tuple(position), tuple(tap))
            return window.read(image, item, index[0] * channels + channel, source, padding)

        return Side(d.product(positions), d.product(patch), pixel, image.type.dtype)

    def filters_of(weights: Elements) -> Elements:
        type = replace(weights.type, shape=(*batch, features, *patch))
        return weights.viewed(type, lambda at: (at[0] * features + at[1], at[-1], *at[2:-1]))

    def store(index: Index, row: Dim, column: Dim, value: Expr) -> None:
        item, *position = k.locate(row, positions)
        group.store((item, index[0] * features + column, *position), value)

    left = replace(patches_of(x, const(0, x.type.dtype.compute)), dtype=narrowest_type(group, anchor, 0))
    if isinstance(x, Quantized) and is_bytes_less_a_zero_point(x, range(len(x.shape))):
        zero_point = x.zero_point[point(x.shape)]
        left = replace(left, bytes=Bytes(patches_of(x.values, zero_point), lambda *_: zero_point))
    return Contraction(batch, left, _right_side(group, anchor, filters_of, 1), store, _stores_along(group, -1))


def _right_side(group: Group, anchor: Step, as_lines: Callable[[Elements], Elements], batch_rank: int) -> Side:
    assert isinstance(anchor.primitive, Product)
    rounded_to = DType.bf16 if anchor.primitive.precision is Precision.MEDIUM else None
    side = weights_side(group, as_lines(group.operands_of(anchor)[1]), batch_rank, rounded_to)
    return replace(side, dtype=narrowest_type(group, anchor, 1)) if side.dtype is DType.f32 else side


def _is_worthwhile(anchor: Step, depth: Dim, columns: Dim) -> bool:
    """Else a thread for each result does as well."""
    is_trivial = depth.high <= THIN or (depth.high < WARP and columns.high <= THIN)
    return anchor.type.dtype.compute.bytes >= 4 and 0 not in anchor.type.shape and not is_trivial


def _stores_along(group: Group, axis: int) -> bool:
    i = point(group.fused.domain)[axis]
    return i != 0 and group.offset.slope(i.symbol) == 1
