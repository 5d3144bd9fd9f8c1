"""Matrix products."""

from __future__ import annotations

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ..registry import operator
from .operands import require_rank


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    require_rank(a, 1)
    require_rank(b, 1)
    product = t.matmul(a if a.rank > 1 else t.unsqueeze(a, [0]), b if b.rank > 1 else t.unsqueeze(b, [1]))
    return t.squeeze(product, [product.rank - end for end, x in ((2, a), (1, b)) if x.rank == 1])


@operator("Gemm", since=7)
def gemm(a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Value:
    require_rank(b, 2, 2, "B")
    left = t.swap_last_axes(a) if transA and a.rank > 1 else a
    product = _scaled(matmul(left, t.swap_last_axes(b) if transB else b), alpha)
    if c is None or beta == 0:
        return product
    require_rank(c, 0, product.rank, "C")
    for given, extent in zip(reversed(c.shape), reversed(product.shape), strict=False):
        check(d.any_of(d.equal(given, 1), d.equal(given, extent)), "C has an extent of {}, not 1 or {}", given, extent)
    return product + t.broadcast_to(_scaled(c, beta), product.shape)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else t.cast(t.cast(x, DType.f64) * factor, x.dtype)
