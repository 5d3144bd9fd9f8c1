"""Turns a product of dequantized operands into an exact integer product, which is scaled once at the end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ir import tensors as t
from ..ir.arithmetic import where
from ..ir.dims import product, shape_of
from ..ir.dtypes import INTEGERS, DType, value_range
from ..ir.folding import known
from ..ir.graph import Node, Region, Value
from ..ir.indexing import aligned
from ..ir.primitives import Broadcast, Cast, Conv, Elementwise, MatMul, Transpose, View
from .rewriter import rewrite

# Two codes less their zero points multiply to under 2**16, so this many terms cannot overflow.
_MAX_DEPTH = 2**15
# Between a dequantized tensor and its product. They are followed by recursion.
MAX_VIEWS = 8


class Dequantized(NamedTuple):
    codes: Value
    scale: Value
    zero_point: Value | None


def dequantized(x: Value) -> Dequantized | None:
    """The operands of `float(codes - zero_point) * scale`, with codes of a byte at most."""
    if x.made_by(Elementwise) != Elementwise("mul") or x.operands[0].made_by(Cast) != Cast(DType.f32):
        return None
    (centred,), scale = x.operands[0].operands, x.operands[1]
    wide, zero_point = centred.operands if centred.made_by(Elementwise) == Elementwise("sub") else (centred, None)
    if wide.made_by(Cast) != Cast(DType.i32):
        return None
    (codes,) = wide.operands
    return Dequantized(codes, scale, zero_point) if codes.dtype in INTEGERS and codes.dtype.bytes == 1 else None


def multiply_codes(graph: Region) -> bool:
    return rewrite(graph, _on_codes)


def _on_codes(node: Node) -> Value | None:
    primitive = node.primitive
    if not isinstance(primitive, MatMul | Conv) or not all(map(_is_dequantized, node.inputs)):
        return None
    if product(primitive.extents(*(x.tensor for x in node.inputs))).high > _MAX_DEPTH:
        return None
    (a, a_scale), (b, b_scale) = map(_parts, node.inputs)
    # A scale can move past the sum only if it is the same for all its terms.
    features, later_axes = (0, b.rank - 2) if isinstance(primitive, Conv) else (b.rank - 1, 0)
    if a_scale is None or b_scale is None or a_scale.tensor.size != 1:
        return None
    if any(extent != 1 for axis, extent in enumerate(aligned(b_scale.shape, b.rank)) if axis != features):
        return None
    per_feature = (b_scale.tensor.size, *shape_of([1] * later_axes))
    return _scaled(t.cast(t.emit(primitive, a, b), DType.f32), t.reshape(a_scale, ()), t.reshape(b_scale, per_feature))


def _scaled(sums: Value, a: Value, b: Value) -> Value:
    """By one factor, unless the product of the two may underflow or overflow."""
    both = a * b
    if (array := known(both)) is not None and np.all(np.isfinite(array) & (abs(array) >= np.finfo(np.float32).tiny)):
        return sums * both
    # An integer times the smaller loses nothing to underflow, and overflows only if the result does.
    is_smaller = abs(a) < abs(b)
    return sums * where(is_smaller, a, b) * where(is_smaller, b, a)


def _is_dequantized(x: Value) -> bool:
    """Whether it is a view of a dequantized tensor whose centred codes stay within 255 of 0."""
    found = dequantized(_behind_views(x))
    if found is None or found.zero_point is None:
        return found is not None
    zero_point, byte = _behind_views(found.zero_point), found.codes.dtype.compute
    if zero_point.made_by(Cast):
        return zero_point.operands[0].dtype.compute is byte
    array, (low, high) = known(zero_point), value_range(byte)
    return array is not None and bool(((array >= low) & (array <= high)).all())


def _behind_views(x: Value) -> Value:
    for _ in range(MAX_VIEWS):
        x = x.operands[0] if x.made_by(View) else x
    return x


def _parts(x: Value) -> tuple[Value, Value | None]:
    """The integers of a dequantized value, and a scale that broadcasts to it, if there is one."""
    view = x.made_by(View)
    if view is None:
        floats, scale = x.operands
        return floats.operands[0], scale.operands[0] if scale.made_by(Broadcast) else scale
    integers, inner = _parts(x.operands[0])
    if inner is not None and inner.tensor.size == 1:
        return t.emit(view, integers), t.reshape(inner, ())
    if inner is not None and isinstance(view, Transpose):
        return t.emit(view, integers), t.emit(view, t.reshape(inner, aligned(inner.shape, x.rank)))
    return t.emit(view, integers), None
