"""Direct convolution: a product whose rows are the output's positions, read in place from the input, with no im2col."""

from __future__ import annotations

import functools
import operator

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, dim
from ...compiler.ir.fused import Step
from ...compiler.ir.indexing import replaced
from ...compiler.ir.primitives import Conv, Elements, Window
from ...compiler.ir.scalars import Expr, const, when
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import Strided
from .gemm.driver import Gemm, write_gemm
from .gemm.formats import prepare
from .gemm.operands import Factors
from .machines import Machine

# So few are not worth making the innermost axis: they fill no vector, and their planes all stay in cache.
_FEW_CHANNELS = 4


def lower_conv(group: Group, anchor: Step, machine: Machine) -> bool:
    conv, (x, w), dtype = anchor.primitive, group.factors_of(anchor), anchor.type.dtype.compute
    assert isinstance(conv, Conv)
    if dtype.bytes < 4 or not machine.microkernel(dtype) or 0 in (*x.shape, *w.shape):
        return False
    window, features, pixels = conv.window, w.shape[0] // conv.groups, as_pixels(x, conv.groups)
    factors = Factors(
        pixels,
        as_matrices(w, conv.groups),
        dtype,
        conv.precision,
        floats=functools.partial(_stored, group.k, pixels.widened(dtype), window),
        tap_rank=len(window.kernel),
        padded=functools.partial(_padded, window),
    )
    operands = prepare(group, machine, factors)

    def place(batch: Index, row: Index, column: Dim) -> Index:
        return tuple(map(operator.add, group.corner, (row[0], batch[0] * features + column, *row[1:])))

    def row_start(batch: Index, row: Index) -> Dim:
        image, _, *position = place(batch, row, ZERO)
        return operands.left.offset((image, *map(operator.mul, position, window.strides), batch[0], ZERO))

    tap_strides = tuple(map(operator.mul, operands.left.strides[1:-2], window.dilations))
    k_axes = operands.k_axes(window.kernel, tap_strides)
    rows = replaced(group.extents, 1)
    write_gemm(group, Gemm(operands, (dim(conv.groups),), rows, k_axes, features, row_start, place))
    return True


def as_pixels(x: Elements, groups: int) -> Elements:
    """[images, *positions, groups, channels]."""
    images, channels, *extents = x.shape
    type = TensorType(x.type.dtype, (images, *extents, dim(groups), channels // groups))
    return x.viewed(type, lambda at: (at[0], at[-2] * type.shape[-1] + at[-1], *at[1:-2]))


def as_matrices(w: Elements, groups: int) -> Elements:
    """[groups, *taps, channels, features], with no axis for a single group."""
    features, batch = w.shape[0] // groups, (dim(groups),) if groups > 1 else ()

    def source(index: Index) -> Index:
        first = index[0] * features if batch else ZERO
        return first + index[-1], index[-2], *index[len(batch) : -2]

    return w.viewed(TensorType(w.type.dtype, (*batch, *w.shape[2:], w.shape[1], features)), source)


def _stored(k: KernelBuilder, pixels: Elements, window: Window) -> Strided:
    """In place if there is no padding. A copy costs less than guarding each tap."""
    stored, padded = Strided.behind(pixels), _padded(window, pixels, const(0, pixels.type.dtype.compute))
    *_, groups, channels = pixels.shape
    is_channels_last = stored is not None and (stored.strides[-1] if channels != 1 else stored.strides[-2]) == 1
    is_planar = (groups * channels).high <= _FEW_CHANNELS and not is_channels_last
    if padded is pixels and stored and (is_planar or is_channels_last):
        return stored
    if not is_planar:
        return materialise(k, padded)
    images, *extents, _, _ = padded.shape
    type = TensorType(padded.type.dtype, (images, groups, channels, *extents))
    planes = materialise(k, padded.viewed(type, lambda at: (at[0], *at[3:], *at[1:3])))
    return Strided(planes.buffer, padded.type, (planes.strides[0], *planes.strides[3:], *planes.strides[1:3]))


def _padded(window: Window, pixels: Elements, border: Expr) -> Elements:
    """With position 0 at the first window's corner."""
    last = window.source(tuple(n - 1 for n in window.extents), tuple(n - 1 for n in window.kernel))
    images, *extents, groups, channels = pixels.shape
    if set(window.before) <= {0} and all(d.less(i, n) == 1 for i, n in zip(last, extents, strict=True)):
        return pixels

    def element(index: Index) -> Expr:
        source = tuple(map(operator.sub, index[1:-2], window.before))
        return when(d.product(map(d.within, source, extents)), pixels[index[0], *source, *index[-2:]], border)

    reaches = (d.maximum(i + before + 1, 0) for i, before in zip(last, window.before, strict=True))
    return Elements(TensorType(pixels.type.dtype, (images, *reaches, groups, channels)), element)
