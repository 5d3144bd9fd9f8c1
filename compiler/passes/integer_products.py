"""Turns a product of dequantized operands into an exact integer product, which is scaled once at the end."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..ir import tensors as t
from ..ir.arithmetic import where
from ..ir.dims import product, shape_of
from ..ir.dtypes import DType
from ..ir.folding import known
from ..ir.graph import Node, Region, Value
from ..ir.indexing import aligned
from ..ir.primitives import Broadcast, Conv, Product, Transpose, View
from ..ir.quantized import Centre, Dequantize
from .rewriter import rewrite

# Two bytes less their zero points multiply to under 2**16, so this many terms cannot overflow.
_MAX_TERMS = 2**15
# Between a dequantized tensor and its product. They are followed by recursion.
_MAX_VIEWS = 8


def multiply_integers(graph: Region) -> bool:
    return rewrite(graph, _on_integers)


def _on_integers(node: Node) -> Value | None:
    primitive = node.primitive
    if not isinstance(primitive, Product) or not all(map(_is_dequantized, node.inputs)):
        return None
    if product(primitive.extents(*(x.tensor for x in node.inputs))).high > _MAX_TERMS:
        return None
    (a, a_scale), (b, b_scale) = map(_parts, node.inputs)
    # A scale can move past the sum only if it is the same for all its terms.
    features, later_axes = (0, b.rank - 2) if isinstance(primitive, Conv) else (b.rank - 1, 0)
    if a_scale is None or b_scale is None or a_scale.tensor.size != 1:
        return None
    if any(extent != 1 for axis, extent in enumerate(aligned(b_scale.shape, b.rank)) if axis != features):
        return None
    per_feature = (b_scale.tensor.size, *shape_of([1] * later_axes))
    sums = t.emit(replace(primitive, accumulator=DType.i32), a, b)
    return _scaled(t.cast(sums, DType.f32), t.reshape(a_scale, ()), t.reshape(b_scale, per_feature))


def _scaled(sums: Value, a: Value, b: Value) -> Value:
    """By one factor, unless the product of the two may underflow or overflow."""
    both = a * b
    if (array := known(both)) is not None and np.all(np.isfinite(array) & (abs(array) >= np.finfo(np.float32).tiny)):
        return sums * both
    # An integer times the smaller loses nothing to underflow, and overflows only if the result does.
    is_smaller = abs(a) < abs(b)
    return sums * where(is_smaller, a, b) * where(is_smaller, b, a)


def _is_dequantized(x: Value) -> bool:
    """Whether it is a view of dequantized integers of a byte at most, with a zero point of their own type."""
    for _ in range(_MAX_VIEWS):
        x = x.operands[0] if x.made_by(View) else x
    dequantize = x.made_by(Dequantize)
    if dequantize is None or dequantize.bits > 8 or dequantize.block > 1:
        return False
    return x.operands[0].dtype is x.operands[1].dtype


def _parts(x: Value) -> tuple[Value, Value | None]:
    """The centred integers of a dequantized value, and a scale that broadcasts to it, if there is one."""
    view = x.made_by(View)
    if view is None:
        values, zero_point, scale = x.operands
        compact = scale.operands[0] if scale.made_by(Broadcast) else scale
        return t.emit(Centre(), values, zero_point), t.cast(compact, DType.f32)
    integers, inner = _parts(x.operands[0])
    if inner is not None and inner.tensor.size == 1:
        return t.emit(view, integers), t.reshape(inner, ())
    if inner is not None and isinstance(view, Transpose):
        return t.emit(view, integers), t.emit(view, t.reshape(inner, aligned(inner.shape, x.rank)))
    return t.emit(view, integers), None
