"""Reading a tensor between its elements. Tables of positions and weights keep the arithmetic out of the channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import floor, fma, maximum, where
from ...ir.builder import check
from ...ir.dims import Dim, DimLike, Index, Shape
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, lift, when

# How many elements on each side of a point count.
RADIUS = {"linear": 1, "cubic": 2}


@dataclass(frozen=True)
class Taps:
    """The elements along `axis` that make up each sample. The tables are [taps, ...], and `row` indexes the rest.

    With no weights there is one tap. If `may_miss`, a position of -1 stands for an element of 0.
    """

    axis: int
    row: Callable[[Index], Index]
    positions: Value
    weights: Value | None = None
    may_miss: bool = False


def as_position(coordinate: Expr) -> Dim:
    return as_dim(coordinate.cast(DType.i32))


def require_addressable(extent: Dim) -> None:
    check(d.less(extent, 2**30), "an axis of {} elements is too long to interpolate", extent)


def neighbour(coordinate: Expr, tap: Dim, count: DimLike) -> tuple[Dim, Expr]:
    """One of the `count` elements around a coordinate, and its distance."""
    below, step = floor(coordinate), tap - (d.dim(count) // 2 - 1)
    return as_position(below) + step, abs(coordinate - below - step)


def weight_at(distance: Expr, mode: str, cubic_a: float = -0.75) -> Expr:
    if mode == "linear":
        return maximum(1 - distance, 0)
    near = ((cubic_a + 2) * distance - (cubic_a + 3)) * distance * distance + 1
    far = cubic_a * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance <= 1, near, where(distance >= 2, 0, far))


def interpolate(x: Value, shape: Shape, axes: Sequence[Taps], source: Callable[[Index], Index] = tuple) -> Value:
    """Each count of taps is a constant. `source` gives the index into `x` along the other axes."""
    tables = [table for taps in axes for table in (taps.positions, taps.weights) if table is not None]

    def element(index: Index, data: Elements, *elements: Elements) -> Expr:
        table = dict(zip(tables, elements, strict=True))

        def blend(at: Index, remaining: Sequence[Taps]) -> Expr:
            if not remaining:
                return data[at]
            taps, total = remaining[0], None
            for tap in range(int(taps.positions.shape[0])):
                position = as_dim(table[taps.positions][tap, *taps.row(index)])
                if taps.may_miss:  # Reading the first element instead costs less than masking lanes.
                    value = blend(replaced(at, taps.axis, d.maximum(position, 0)), remaining[1:])
                    value = where(lift(d.at_most(0, position), DType.bool), value, 0)
                else:
                    value = blend(replaced(at, taps.axis, position), remaining[1:])
                if taps.weights is None:
                    return value
                weight = table[taps.weights][tap, *taps.row(index)]
                total = value * weight if total is None else fma(value, weight, total)
            assert total is not None
            return total

        has_elements = d.product(d.less(0, x.shape[taps.axis]) for taps in axes if taps.may_miss)
        return when(has_elements, blend(source(index), axes), 0)

    return t.generate(x.dtype, shape, element, x, *tables)


def arithmetic_type(dtype: DType) -> DType:
    """One that holds every value of `dtype`, or nearly."""
    return dtype.compute if dtype in FLOATS else DType.f32 if dtype.bytes < 4 else DType.f64
