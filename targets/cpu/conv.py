"""Direct convolution: a product whose rows are the output's positions, read in place from a channels-last input."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim, Index, dim
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import unflatten
from ...compiler.ir.primitives import Conv, Elements, Window
from ...compiler.ir.scalars import Expr, const
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .machines import Machine
from .matmul import TILED_TYPES
from .panels import Panels, as_panels, pack
from .products import Product, multiply
from .tiles import Depth


@dataclass(frozen=True)
class FilterPanels:
    """A matrix for each group, whose depth is the taps and then the channels."""

    groups: int
    width: int

    def __call__(self, filters: np.ndarray) -> np.ndarray:
        by_group = np.moveaxis(filters, 1, -1).reshape(self.groups, len(filters) // self.groups, -1)
        return as_panels(by_group.swapaxes(1, 2), self.width)


def lower_conv(group: Group, anchor: Step, machine: Machine) -> bool:
    k, conv, (x, w), dtype = group.k, anchor.primitive, group.operands_of(anchor), anchor.type.dtype.compute
    assert isinstance(conv, Conv)
    if dtype not in TILED_TYPES or 0 in (*x.shape, *w.shape):
        return False
    window, features, channels = conv.window, w.shape[0] // conv.groups, w.shape[1]
    source, width = _padded(k, x, window), machine.panel_width(dtype)
    if (number := group.constant(anchor, 1)) is not None:
        right = Panels(k.packed(number, w.type.dtype, FilterPanels(conv.groups, width)), (dim(conv.groups),), (dim(1),))
    else:
        right = pack(k, _as_matrices(w, conv.groups), width)

    def row_start(batch: Index, row: Index) -> Dim:
        corner = (i * stride for i, stride in zip(row[1:], window.strides, strict=True))
        return source.offset((row[0], batch[0] * channels, *corner))

    tap_strides = (stride * gap for stride, gap in zip(source.strides[2:], window.dilations, strict=True))
    product = Product(
        batch=(dim(conv.groups),),
        rows=(x.shape[0], *window.extents),
        depth=Depth.of((*window.kernel, channels), (*tap_strides, source.strides[1])),
        columns=features,
        left=source.buffer,
        row_start=row_start,
        panels=right.buffer,
        matrix=right.matrix,
        index=lambda batch, row, column: (row[0], batch[0] * features + column, *row[1:]),
    )
    multiply(group, machine, product)
    return True


def _padded(k: KernelBuilder, x: Elements, window: Window) -> Strided:
    """Channels-last, with index 0 at the first window's corner. A copy costs less than guarding each tap."""
    last = window.source(tuple(n - 1 for n in window.extents), tuple(n - 1 for n in window.kernel))
    is_inside = set(window.before) <= {0} and all(d.less(i, n) == 1 for i, n in zip(last, x.shape[2:], strict=True))
    if is_inside and (stored := Strided.behind(x)) and (stored.strides[1] == 1 or x.shape[1] == 1):
        return stored

    def element(index: Index) -> Expr:
        source = tuple(i - before for i, before in zip(index[2:], window.before, strict=True))
        return window.read(x, index[0], index[1], source, const(0, x.type.dtype.compute))

    extents = (d.maximum(i + before + 1, 0) for i, before in zip(last, window.before, strict=True))
    return materialise(k, Elements(TensorType(x.type.dtype, (*x.shape[:2], *extents)), element), innermost=1)


def _as_matrices(w: Elements, groups: int) -> Elements:
    features, depth = w.shape[0] // groups, (*w.shape[2:], w.shape[1])

    def element(index: Index) -> Expr:
        *tap, channel = unflatten(index[1], depth)
        return w[index[0] * features + index[2], channel, *tap]

    return Elements(TensorType(w.type.dtype, (dim(groups), d.product(depth), features)), element)
