"""Direct convolution: a product whose rows are the output's positions, read in place from the input."""

from __future__ import annotations

import operator

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, dim
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import replaced
from ...compiler.ir.primitives import Conv, Elements, Window
from ...compiler.ir.scalars import Dot, Expr, const
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .machines import Machine
from .matmul import TILED_TYPES
from .pairs import fit_pairs, paired, store_paired
from .panels import panels_of
from .products import Product, multiply
from .quads import Quads
from .tiles import Depth, tiled_for

# So few are not worth making the innermost axis: they fill no vector, and their planes all stay in cache.
_FEW_CHANNELS = 4


def lower_conv(group: Group, anchor: Step, machine: Machine) -> bool:
    k, conv, (x, w), dtype = group.k, anchor.primitive, group.operands_of(anchor), anchor.type.dtype.compute
    assert isinstance(conv, Conv)
    if dtype not in TILED_TYPES or 0 in (*x.shape, *w.shape):
        return False
    window, features = conv.window, w.shape[0] // conv.groups
    machine = tiled_for(machine, features, dtype)
    width, depth_rank, zero = machine.panel_width(dtype), len(window.kernel) + 1, const(0, dtype)
    if quads := Quads.of(group, machine, x, _as_matrices(w, 1)) if conv.groups == 1 else None:
        codes = _padded(quads.codes, window, quads.zero.cast(quads.codes.type.dtype))
        dot, source, right, machine = machine.byte_dot, quads.stored(codes, 1), quads.right, quads.machine
    elif fit_pairs(x, w) and (conv.groups == 1 or w.shape[1] % 2 == 0):
        dot, source = Dot.PAIRS, store_paired(k, _padded(x, window, zero), 1)
        right = panels_of(group, _as_matrices(paired(w, 1), conv.groups), width, depth_rank)
    else:
        dot, source = None, _stored(k, x, _padded(x, window, zero))
        right = panels_of(group, _as_matrices(w, conv.groups), width, depth_rank)
    channels = quads.words if quads else d.ceildiv(w.shape[1], 2 if dot else 1)

    def place(batch: Index, row: Index, column: Dim) -> Index:
        return tuple(map(operator.add, group.corner, (row[0], batch[0] * features + column, *row[1:])))

    def row_start(batch: Index, row: Index) -> Dim:
        image, _, *position = place(batch, row, ZERO)
        return source.offset((image, batch[0] * channels, *map(operator.mul, position, window.strides)))

    tap_strides = (stride * gap for stride, gap in zip(source.strides[2:], window.dilations, strict=True))
    product = Product(
        batch=(dim(conv.groups),),
        rows=replaced(group.extents, 1),
        depth=Depth.of((*window.kernel, channels), (*tap_strides, source.strides[1]), dot),
        columns=features,
        left=source.buffer,
        row_start=row_start,
        right=right,
        index=place,
        multiplier=quads.multiplier if quads else None,
    )
    multiply(group, machine, product)
    return True


def _as_matrices(w: Elements, groups: int) -> Elements:
    """[groups, *taps, channels, features], with no axis for a single group."""
    features, batch = w.shape[0] // groups, (dim(groups),) * (groups > 1)

    def element(index: Index) -> Expr:
        first = index[0] * features if batch else ZERO
        return w[first + index[-1], index[-2], *index[len(batch) : -2]]

    return Elements(TensorType(w.type.dtype, (*batch, *w.shape[2:], w.shape[1], features)), element)


def _stored(k: KernelBuilder, x: Elements, padded: Elements) -> Strided:
    """In place if there is no padding. A copy costs less than guarding each tap."""
    stored = Strided.behind(x)
    is_planar = x.shape[1].high <= _FEW_CHANNELS and not (stored and stored.strides[1] == 1 and x.shape[1] != 1)
    if padded is x and stored and (is_planar or stored.strides[1] == 1):
        return stored
    return materialise(k, padded, innermost=None if is_planar else 1)


def _padded(x: Elements, window: Window, zero: Expr) -> Elements:
    """With index 0 at the first window's corner."""
    last = window.source(tuple(n - 1 for n in window.extents), tuple(n - 1 for n in window.kernel))
    if set(window.before) <= {0} and all(d.less(i, n) == 1 for i, n in zip(last, x.shape[2:], strict=True)):
        return x

    def element(index: Index) -> Expr:
        source = tuple(i - before for i, before in zip(index[2:], window.before, strict=True))
        return window.read(x, index[0], index[1], source, zero)

    extents = (d.maximum(i + before + 1, 0) for i, before in zip(last, window.before, strict=True))
    return Elements(TensorType(x.type.dtype, (*x.shape[:2], *extents)), element)
