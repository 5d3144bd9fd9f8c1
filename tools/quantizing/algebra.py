"""Linear algebra on our own matmul, whose bits depend on neither the CPU nor the threads, as those of a BLAS do."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx.parser

from ...api.compiling import compile
from ...runtime.model import Model

_MATMUL = """
<ir_version: 8, opset_import: ["": 17]>
matmul (float[m, k] a, float[k, n] b) => (float[m, n] c) { c = MatMul(a, b) }
"""


@functools.cache
def _compiled_matmul() -> Model:
    return compile(onnx.parser.parse_model(_MATMUL))


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    feeds = {"a": np.ascontiguousarray(a, np.float32), "b": np.ascontiguousarray(b, np.float32)}
    product: np.ndarray = _compiled_matmul().run(feeds)["c"]
    return product


def sweep(rows: range, finish: Callable[[int], None], update: Callable[[slice, slice], None]) -> None:
    """Finishes the rows in order, each after `update(done, pending)` has applied all the earlier ones to it.

    Halving turns what would be a rank-one update for each row into a few large products.
    """
    if len(rows) == 1:
        finish(rows[0])
        return
    middle = rows[len(rows) // 2]
    sweep(range(rows.start, middle), finish, update)
    update(slice(rows.start, middle), slice(middle, rows.stop))
    sweep(range(middle, rows.stop), finish, update)


def cholesky(matrix: np.ndarray, least_pivot: float) -> np.ndarray:
    """The upper triangular R whose RᵀR is `matrix`, in its place. Rounding takes no pivot below `least_pivot`."""

    def finish(row: int) -> None:
        matrix[row, :row] = 0
        matrix[row, row] = max(matrix[row, row], least_pivot)
        matrix[row, row:] /= np.sqrt(matrix[row, row])

    def update(done: slice, pending: slice) -> None:
        matrix[pending, pending.start :] -= matmul(matrix[done, pending].T, matrix[done, pending.start :])

    sweep(range(len(matrix)), finish, update)
    return matrix
