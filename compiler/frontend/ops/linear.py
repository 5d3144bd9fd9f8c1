"""Matrix products."""

from __future__ import annotations

from ....runtime.precision import Precision
from ...ir import tensors as t
from ...ir.arithmetic import maximum, sqrt
from ...ir.builder import refusal
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ..registry import operator
from .contrib import MICROSOFT, require_reals
from .operands import require_one_of, require_rank, require_same_type, stretched


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return product_of(a, b)


def product_of(a: Value, b: Value, accumulator: DType | None = None, precision: Precision = Precision.HIGHEST) -> Value:
    """Of matrices or vectors, as in NumPy."""
    require_rank(a, 1)
    require_rank(b, 1)
    rows = a if a.rank > 1 else t.unsqueeze(a, [0])
    columns = b if b.rank > 1 else t.unsqueeze(b, [1])
    product = t.matmul(rows, columns, accumulator, precision)
    return t.squeeze(product, [product.rank - end for end, x in ((2, a), (1, b)) if x.rank == 1])


@operator("Gemm", since=7)
def gemm(a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int) -> Value:
    require_rank(b, 2, 2, "B")
    left = t.swap_last_axes(a) if transA and a.rank > 1 else a
    product = _scaled(matmul(left, t.swap_last_axes(b) if transB else b), alpha)
    if c is None or beta == 0:
        return product
    require_rank(c, 0, product.rank, "C")
    return product + stretched(_scaled(c, beta), product.shape, "C")


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else t.cast(t.cast(x, DType.f64) * factor, x.dtype)


@operator("CDist", domain=MICROSOFT)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    """From one matrix product, in float64 because its terms cancel between near points."""
    require_one_of("metric", metric, ("sqeuclidean", "euclidean"))
    require_reals(a)
    require_same_type(a, b)
    require_rank(a, 2, 2, "A")
    require_rank(b, 2, 2, "B")
    rows, columns = t.cast(a, DType.f64), t.swap_last_axes(t.cast(b, DType.f64))
    norms = t.reduce("add", rows * rows, [1]) + t.reduce("add", columns * columns, [0])
    squares = maximum(norms - 2 * t.matmul(rows, columns), 0)
    return t.cast(sqrt(squares) if metric == "euclidean" else squares, a.dtype)


@operator("MatMulInteger16", domain=MICROSOFT)
def matmul_of_shorts(a: Value, b: Value) -> Value:
    if not {a.dtype, b.dtype} <= {DType.i16, DType.u16}:
        raise refusal("its operands must be 16-bit integers")
    dtype = DType.i32 if DType.i16 in (a.dtype, b.dtype) else DType.u32
    return matmul(t.cast(a, dtype), t.cast(b, dtype))
