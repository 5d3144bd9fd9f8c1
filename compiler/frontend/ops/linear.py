"""Matrix products."""

from __future__ import annotations

from ....runtime.precision import Precision
from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, is_nan, where
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.scalars import const
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from .operands import require_rank, stretched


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


@operator("Det")
def determinant(x: Value) -> Value:
    """By Gaussian elimination with partial pivoting, in float64."""
    require_rank(x, 2)
    size = t.agree(x.shape[-2], x.shape[-1], "the rows and the columns of its matrices")

    def eliminate(k: KernelBuilder, matrices: Buffer, result: Buffer) -> None:
        with k.parallel(d.product(x.shape[:-2]), size * size * size + 16) as item:
            a, product = k.private("matrix", DType.f64, size * size), k.variable(const(1, DType.f64))
            with k.loop(0, size * size) as position:
                k.store(a, position, matrices[item * size * size + position])
            with k.loop(0, size) as step:
                best = k.variable(step)
                with k.loop(step + 1, size) as row:
                    rival = a[row * size + step]
                    is_larger = is_nan(rival) | (abs(rival) > abs(a[as_dim(best.value) * size + step]))
                    k.assign(best, where(is_larger, row, best.value))
                chosen = k.bind(best.value)
                with k.loop(step, size) as column:
                    displaced = k.let(a[step * size + column])
                    k.store(a, step * size + column, a[chosen * size + column])
                    k.store(a, chosen * size + column, displaced)
                pivot = k.let(a[step * size + step])
                k.assign(product, product.value * where(equal(best.value, step), pivot, -pivot))
                with k.branch(~equal(pivot, 0)), k.loop(step + 1, size) as row:
                    factor = k.let(a[row * size + step] / pivot)
                    with k.loop(step + 1, size) as column:
                        k.store(a, row * size + column, a[row * size + column] - factor * a[step * size + column])
            k.store(result, item, product.value)

    return routine(eliminate, [x], [TensorType(x.dtype, x.shape[:-2])])[0]
