"""Determinants and inverses, by Gaussian elimination with partial pivoting, in float64."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, is_nan, where
from ...ir.dims import Dim
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.scalars import Expr, const, lift
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import LANES, routine
from ..registry import operator
from .contrib import MICROSOFT, require_reals
from .operands import require_rank


@dataclass(frozen=True)
class _System:
    """`size` rows of `width` numbers: a square matrix, and after it any right-hand sides."""

    k: KernelBuilder
    cells: Buffer
    size: Dim
    width: Dim

    def at(self, row: Dim, column: Dim) -> Expr:
        return self.cells[row * self.width + column]

    def put(self, row: Dim, column: Dim, value: Expr, mask: Dim | int = 1) -> None:
        self.k.store(self.cells, row * self.width + column, value, mask)

    def subtract(self, row: Dim, pivot_row: Dim, first: Dim) -> None:
        """Eliminates the pivot's column from a row. Only the columns from `first` on are still read."""
        factor = self.k.let(self.at(row, pivot_row) / self.at(pivot_row, pivot_row))
        for lanes in self.k.vectors(d.maximum(self.width - first, 0), LANES):
            column = first + lanes.index
            self.put(row, column, self.at(row, column) - factor * self.at(pivot_row, column), lanes.mask)

    def triangulate(self) -> Expr:
        """Returns the determinant."""
        k = self.k
        product = k.variable(const(1, DType.f64))
        with k.loop(0, self.size) as step:
            best = k.variable(step)
            with k.loop(step + 1, self.size) as row:
                rival = self.at(row, step)
                is_larger = is_nan(rival) | (abs(rival) > abs(self.at(as_dim(best.value), step)))
                k.assign(best, where(is_larger, row, best.value))
            chosen = k.bind(best.value)
            with k.loop(step, self.width) as column:
                displaced = k.let(self.at(step, column))
                self.put(step, column, self.at(chosen, column))
                self.put(chosen, column, displaced)
            pivot = k.let(self.at(step, step))
            k.assign(product, product.value * where(equal(best.value, step), pivot, -pivot))
            with k.branch(~equal(pivot, 0)), k.loop(step + 1, self.size) as row:
                self.subtract(row, step, step + 1)
        return product.value


def _size_of(x: Value) -> Dim:
    require_rank(x, 2)
    return t.agree(x.shape[-2], x.shape[-1], "the rows and the columns of its matrices")


@operator("Det")
def determinant(x: Value) -> Value:
    size = _size_of(x)

    def eliminate(k: KernelBuilder, matrices: Buffer, result: Buffer) -> None:
        with k.parallel(d.product(x.shape[:-2]), size * size * size + 16) as item:
            system = _System(k, k.private("matrix", DType.f64, size * size), size, size)
            with k.nest([size, size]) as (row, column):
                system.put(row, column, matrices[(item * size + row) * size + column])
            k.store(result, item, system.triangulate())

    return routine(eliminate, [x], [TensorType(x.dtype, x.shape[:-2])])[0]


@operator("Inverse", domain=MICROSOFT)
def inverse(x: Value) -> Value:
    """That of a singular matrix has infinities or NaNs."""
    require_reals(x)
    size = _size_of(x)

    def invert(k: KernelBuilder, matrices: Buffer, result: Buffer) -> None:
        with k.parallel(d.product(x.shape[:-2]), size * size * size + 16) as item:
            system = _System(k, k.private("matrix", DType.f64, 2 * size * size), size, 2 * size)
            with k.nest([size, size]) as (row, column):
                system.put(row, column, matrices[(item * size + row) * size + column])
                system.put(row, size + column, lift(d.equal(row, column), DType.f64))
            system.triangulate()
            with k.loop(0, size) as count:
                step = k.position(lift(size - 1 - count), size)
                with k.loop(0, step) as row:
                    system.subtract(row, step, size)
                with k.loop(0, size) as column:
                    solved = system.at(step, size + column) / system.at(step, step)
                    k.store(result, (item * size + step) * size + column, solved)

    return routine(invert, [x], [x.tensor])[0]
