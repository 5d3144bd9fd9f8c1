"""The two operands of a product: as a template describes them, and as a micro-kernel reads them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from ....compiler.ir import dims as d
from ....compiler.ir.dims import Dim, Index, Shape
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import replaced
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, const, when
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.maps import materialise
from ....compiler.lowering.storage import Strided
from ....runtime.precision import Precision
from .k_axes import KAxes
from .microkernel import Lookahead
from .panels import Panel, Panels
from .row_tiles import RowTile
from .schedule import Schedule


@dataclass(frozen=True)
class Factors:
    """`left` is [..., run] and `right` is [*batch, *taps, run, N], so K is the taps and the run together.

    `padded` adds a border of some value to the left operand, or to anything of its shape. `floats` stores it as it is.
    """

    left: Elements
    right: Elements
    accumulator: DType
    precision: Precision
    floats: Callable[[], Strided]
    tap_rank: int = 0
    padded: Callable[[Elements, Expr], Elements] = lambda x, border: x

    @property
    def batch(self) -> Shape:
        return self.right.shape[: -2 - self.tap_rank]

    @property
    def taps(self) -> Shape:
        return self.right.shape[len(self.batch) : -2]

    @property
    def run(self) -> Dim:
        return self.right.shape[-2]

    @property
    def columns(self) -> Dim:
        return self.right.shape[-1]

    def padded_with_zeros(self) -> Elements:
        return self.padded(self.left, const(0, self.left.type.dtype.compute))


class PanelProduct(Protocol):
    def __call__(self, tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
        """Stores the product of a tile with the panel of that number."""


@dataclass(frozen=True)
class Operands:
    """The last axis of `left` has the words of a run. Formats that need more than the sums replace the methods."""

    schedule: Schedule
    left: Strided
    right: Panels

    @property
    def result(self) -> DType:
        return self.schedule.microkernel.accumulator

    def k_axes(self, taps: Shape = (), strides: Shape = ()) -> KAxes:
        return KAxes.of((*taps, self.left.type.shape[-1]), (*strides, self.left.strides[-1]))

    def for_tile(self, tile: RowTile, k_axes: KAxes, batch: Index) -> PanelProduct:
        """Does what all the panels share."""

        def multiply(tile: RowTile, number: Dim, panel: Panel, staged: Buffer, ahead: Lookahead) -> None:
            tile.multiply(k_axes, panel, staged, self.schedule.nr, ahead)

        return multiply

    def finish(self, panel: Panel, k_axes: KAxes, columns: Dim, staged: Expr) -> Expr:
        """A result, at some columns of the panel."""
        return staged


def zero_extended(x: Elements, axis: int, multiple: int) -> Elements:
    extent = d.round_up(x.shape[axis], multiple)
    if extent == x.shape[axis]:
        return x
    type = replace(x.type, shape=replaced(x.shape, axis, extent))
    return Elements(type, lambda index: when(d.less(index[axis], x.shape[axis]), x[index], 0))


def in_words(x: Elements, axis: int) -> Elements:
    """Narrow terms along an axis, with as many in each word as fit. The first has the lowest bits."""
    dtype = x.type.dtype
    count, unsigned = 4 // dtype.bytes, DType[f"u{8 * dtype.bytes}"]
    whole = zero_extended(x, axis, count)

    def element(index: Index) -> Expr:
        terms = [whole[replaced(index, axis, count * index[axis] + number)] for number in range(count)]
        word, *higher = (term.cast(dtype).bitcast(unsigned).cast(DType.i32) for term in terms)
        for number, field in enumerate(higher, 1):
            word |= field << number * 8 * dtype.bytes
        return word

    return Elements(
        replace(x.type, dtype=DType.i32, shape=replaced(x.shape, axis, whole.shape[axis] // count)), element
    )


def store_words(k: KernelBuilder, x: Elements, kr: int) -> Strided:
    """`in_words` along the last axis, padded to `kr` terms: in place if they lie so, and else a copy."""
    axis, dtype = len(x.shape) - 1, x.type.dtype
    count, whole = 4 // dtype.bytes, zero_extended(x, axis, kr)
    stored = Strided.narrow_behind(whole)
    is_in_words = stored and stored.buffer.dtype is dtype and stored.strides[-1] == 1
    if not (stored and is_in_words and all(offset % count == 0 for offset in (stored.start, *stored.strides[:-1]))):
        if whole.shape[-1] == count:  # Vectors then run along another axis.
            return materialise(k, in_words(x, axis))
        stored = materialise(k, whole, dtype=dtype)
    type = replace(x.type, dtype=DType.i32, shape=replaced(x.shape, axis, whole.shape[-1] // count))
    strides = (*(stride // count for stride in stored.strides[:-1]), d.dim(1))
    return Strided(k.buffer_at(stored.buffer.address(stored.start), DType.i32), type, strides)
