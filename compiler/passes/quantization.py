"""Turns a product of dequantized operands into an exact integer product, which is scaled once at the end."""

from __future__ import annotations

from ..ir import tensors as t
from ..ir.dims import product, shape_of
from ..ir.dtypes import INTEGERS, DType
from ..ir.folding import known
from ..ir.graph import Node, Region, Value
from ..ir.indexing import aligned
from ..ir.primitives import Broadcast, Cast, Conv, Elementwise, MatMul, Transpose, View
from .rewriter import rewrite

# Two codes less their zero points multiply to under 2**16, so this many terms cannot overflow.
_MAX_DEPTH = 2**15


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
    rank, features = b.rank, 0 if isinstance(primitive, Conv) else b.rank - 1
    if a_scale is None or b_scale is None or a_scale.tensor.size != 1:
        return None
    if any(extent != 1 for axis, extent in enumerate(aligned(b_scale.shape, rank)) if axis != features):
        return None
    per_feature = (b_scale.tensor.size, *shape_of([1] * (rank - 2 if isinstance(primitive, Conv) else 0)))
    return t.cast(t.emit(primitive, a, b), DType.f32) * (t.reshape(a_scale, ()) * t.reshape(b_scale, per_feature))


def _is_dequantized(x: Value) -> bool:
    """Whether it is a view of `float(codes - zero_point) * scale`, with codes of a byte at most."""
    while x.made_by(View):
        x = x.operands[0]
    if x.made_by(Elementwise) != Elementwise("mul") or x.operands[0].made_by(Cast) != Cast(DType.f32):
        return False
    (centred,) = x.operands[0].operands
    codes = centred.operands[0] if centred.made_by(Elementwise) == Elementwise("sub") else centred
    source = codes.operands[0].dtype if codes.made_by(Cast) == Cast(DType.i32) else DType.f32
    return source in INTEGERS and source.bytes == 1 and (codes is centred or _is_small(centred.operands[1]))


def _is_small(zero_point: Value) -> bool:
    while zero_point.made_by(View):
        zero_point = zero_point.operands[0]
    if zero_point.made_by(Cast):
        return zero_point.operands[0].dtype in INTEGERS and zero_point.operands[0].dtype.bytes == 1
    array = known(zero_point)
    return array is not None and bool(((array >= -128) & (array <= 255)).all())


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
