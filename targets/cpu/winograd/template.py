"""Chooses whether a convolution is worth transforming, by which scheme, and in which arithmetic."""

from __future__ import annotations

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Shape
from ....compiler.ir.dtypes import DType
from ....compiler.ir.fused import Step
from ....compiler.ir.indexing import point
from ....compiler.ir.primitives import Conv, Elements
from ....compiler.ir.quantized import Quantized
from ....compiler.ir.scalars import const
from ....compiler.ir.substitution import TYPICAL_SIDE, estimate
from ....compiler.lowering.group import Group
from ....compiler.lowering.maps import materialise
from ....compiler.lowering.storage import Strided
from ....runtime.precision import Precision
from ..conv import as_matrices
from ..gemm.cached_rows import FloatRows, PairedRows, ScaledRows
from ..gemm.formats import plain_schedule
from ..gemm.packing import constant_view
from ..gemm.scaled import fast_encoding, scaled_schedule
from ..gemm.scaling import Blocks, Int16
from ..machines import Machine
from .filters import TransformedFilters
from .outliers import Outliers
from .patches import convolve
from .toom_cook import F2, F4, TAPS, WHOLE_F4, WHOLE_RESULT_LIMIT, ToomCook

_MIN_CHANNELS = 16
# Scaling a row of transformed data takes as long as its products with so many features save, and this much more.
_FEATURES_PER_SCALING, _TERMS_PER_SCALING = 16, 2048
# Fetching a weight from memory takes about as long as this many uses of it.
_USES_PER_FETCH = 10


def lower_winograd(group: Group, anchor: Step, machine: Machine) -> bool:
    conv, (x, w), dtype = anchor.primitive, group.factors_of(anchor), anchor.type.dtype.compute
    assert isinstance(conv, Conv)
    window, (features, channels) = conv.window, w.shape[:2]
    is_plain = window.kernel == d.shape_of([TAPS, TAPS]) and {*window.strides, *window.dilations, conv.groups} == {1}
    if not is_plain or min(features.low, channels.low) < _MIN_CHANNELS:
        return False
    if (scheme := _best_scheme(window.extents)) is None:
        return False
    if dtype is DType.i32:
        # A smaller saving does not pay for widening the bytes.
        return scheme is F4 and _lower_exactly(group, conv, x, w, machine)
    if dtype is not DType.f32 or (weights := constant_view(group, as_matrices(w, 1))) is None:
        return False

    k, (number, view) = group.k, weights
    rows = _rows_of_floats(machine, conv.precision, channels, features)
    filters = k.packed(number, rows.schedule.microkernel.accumulator, rows.packing(TransformedFilters(view, scheme), 1))
    outliers = Outliers.of(k, number, view, rows, scheme)
    stored = Strided.narrow_behind(x)
    image = stored if stored and stored.strides[1] == 1 else materialise(k, x.widened(dtype), innermost=1)
    convolve(group, window, image, filters, scheme, rows, outliers)
    return True


def _rows_of_floats(machine: Machine, precision: Precision, channels: Dim, features: Dim) -> FloatRows:
    """The transforms magnify errors, so of the lower precisions only int16 will do."""
    pays = int(channels * (features - _FEATURES_PER_SCALING)) > _TERMS_PER_SCALING
    if pays and fast_encoding(machine, precision) == Int16():
        return ScaledRows(scaled_schedule(machine, Blocks.of(channels), features), channels)
    return FloatRows(plain_schedule(machine, DType.f32, features), channels)


def _lower_exactly(group: Group, conv: Conv, x: Elements, w: Elements, machine: Machine) -> bool:
    """For signed bytes that are sure to give small enough results."""
    of_pairs, of_bytes = machine.microkernel(DType.i16), machine.microkernel(DType.i8)
    # With an instruction that adds up four products, the direct way is as fast.
    if not of_pairs or (of_bytes and of_bytes.rate >= 4):
        return False
    if not (isinstance(x, Quantized) and isinstance(w, Quantized) and x.is_bytes_less_one_zero_point()):
        return False
    if (weights := constant_view(group, as_matrices(w.values, 1))) is None:
        return False
    (number, view), (features, channels) = weights, w.shape[:2]
    operand = group.operands[number]
    is_as_stored = operand.type.shape == w.shape and view.strides[-1] == operand.strides[0]
    is_symmetric = operand.type.dtype is DType.i8 and w.zero_point[point(w.shape)] is const(0, DType.i8)
    if not (is_as_stored and is_symmetric and 255 * operand.largest_filter < WHOLE_RESULT_LIMIT and channels % 2 == 0):
        return False
    rows = PairedRows(machine.schedule(of_pairs, features), channels)
    filters = group.k.packed(number, DType.i32, rows.packing(TransformedFilters(view, WHOLE_F4), 1))
    convolve(group, conv.window, materialise(group.k, x, innermost=1), filters, WHOLE_F4, rows)
    return True


def _best_scheme(extents: Shape) -> ToomCook | None:
    """From the shape of one image alone, since the choice changes the rounding."""

    def cost(products: int, outputs: int) -> int:
        uses = estimate(d.product(d.ceildiv(extent, outputs) for extent in extents), TYPICAL_SIDE)
        return products * max(uses, _USES_PER_FETCH) + products * _USES_PER_FETCH // 2

    best = min(F2, F4, key=lambda scheme: cost(scheme.inputs**2, scheme.outputs))
    return best if cost(best.inputs**2, best.outputs) < 0.8 * cost(TAPS * TAPS, 1) else None
