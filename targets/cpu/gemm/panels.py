"""The right operand of a product, cut into panels of columns, so that a tile reads it in order.

Memory is laid out as [matrix, panel, K, NR], and the last panel is padded. An operand that is computed from
constants (widened, or dequantized) stays so: each constant gets this layout, and the tile computes the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import mul

from ....compiler.ir import dims as d
from ....compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ....compiler.ir.indexing import flatten, point, replaced, unflatten
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, find, when
from ....compiler.ir.substitution import Substitution
from ....compiler.ir.types import TensorType
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Bindings
from ....compiler.lowering.maps import materialise
from .packing import ConstantView, PlainPanels

# The general position within a panel.
STEP, COLUMN = d.symbol("panel_step"), d.symbol("panel_column")
_MAX_REPEATS = 256


@dataclass(frozen=True)
class Panel:
    """`element` is at the general position. `start` is its largest buffer. A word there may serve several steps."""

    element: Expr
    start: Buffer
    steps_per_word: int = 1

    @staticmethod
    def stored(buffer: Buffer, width: int) -> Panel:
        return Panel(buffer[STEP * width + COLUMN], buffer)

    def read(self, step: Dim, columns: Dim) -> Expr:
        return Substitution({STEP: step, COLUMN: columns}).expr(self.element)


@dataclass(frozen=True)
class Panels:
    """`sizes` has each buffer's elements in one panel, the largest first, and `count` is the panels of a matrix.

    Along each leading axis there are `distinct` matrices, each shared by `repeats` neighbours.
    """

    element: Expr
    sizes: Mapping[Buffer, Dim]
    count: Dim
    distinct: Shape
    repeats: Shape
    steps_per_word: int = 1

    @staticmethod
    def stored(buffer: Buffer, width: int, size: Dim, columns: Dim, batch: Shape = ()) -> Panels:
        """Each panel takes `size` elements."""
        element = Panel.stored(buffer, width).element
        return Panels(element, {buffer: size}, d.ceildiv(columns, width), batch, (dim(1),) * len(batch))

    @property
    def is_computed(self) -> bool:
        return self.element.op != "load"

    @property
    def bytes(self) -> Dim:
        """Of one panel, in the largest buffer."""
        buffer, size = next(iter(self.sizes.items()))
        return size * buffer.dtype.bytes

    def reader(self, k: KernelBuilder, number: Dim) -> Callable[[Dim, Dim], Expr]:
        """`Panel.read` for a parameter of one matrix, which may be a constant that is stored nowhere."""
        return self.panel(k, (), number).read if self.sizes else lambda step, columns: self.element

    def panel(self, k: KernelBuilder, batch: Index, number: Dim) -> Panel:
        """Axes that `batch` leaves out at the end have only one matrix."""
        which = [ZERO if n == 1 else i // r for i, n, r in zip(batch, self.distinct, self.repeats, strict=False)]
        position = flatten(which, self.distinct[: len(which)]) * self.count + number
        moved = {buffer: k.pointer(buffer, position * size) for buffer, size in self.sizes.items()}
        rebase = Substitution(rule=lambda x: moved[x.attr][x.dims[0]] if x.op == "load" and x.attr in moved else None)
        return Panel(rebase.expr(self.element), next(iter(moved.values())), self.steps_per_word)


def panels_of(bindings: Bindings, matrices: Elements, width: int, k_rank: int = 1) -> Panels:
    """Of [*batch, *k_axes, columns]: at compile time if they are made of constants, and else in each run."""
    batch_rank = len(matrices.shape) - k_rank - 1
    return _from_constants(bindings, matrices, width, batch_rank) or _copied(bindings.k, matrices, width, batch_rank)


def _copied(k: KernelBuilder, matrices: Elements, width: int, batch_rank: int) -> Panels:
    index, (*k_axes, columns) = point(matrices.shape), matrices.shape[batch_rank:]
    batch = list(zip(index[:batch_rank], matrices.shape, strict=False))
    repeats = tuple(repeats_along(matrices[index], i, extent) for i, extent in batch)
    distinct = d.shape_of(1 if r == extent else extent // r for (_, extent), r in zip(batch, repeats, strict=True))

    def element(at: Index) -> Expr:
        column = at[batch_rank] * width + at[-1]
        value = matrices[*map(mul, at, repeats), *at[batch_rank + 1 : -1], column]
        # Only the last panel needs masks, which make a strided load a slow gather.
        return when(d.at_most((at[batch_rank] + 1) * width, columns), value, when(d.less(column, columns), value, 0))

    count = d.ceildiv(columns, width)
    copy = materialise(k, Elements(TensorType(matrices.type.dtype, (*distinct, count, *k_axes, dim(width))), element))
    sizes = {copy.buffer: d.product(k_axes) * width}
    return Panels(Panel.stored(copy.buffer, width).element, sizes, count, distinct, repeats)


def _from_constants(bindings: Bindings, matrices: Elements, width: int, batch_rank: int) -> Panels | None:
    shape, index = matrices.shape, point(matrices.shape)
    if matrices.type.size.value is None:
        return None
    packed: dict[Expr, Expr] = {}
    sizes: dict[Buffer, Dim] = {}
    loads = [x for x in find("load", matrices[index]) if any(i != 0 and i.symbol in x.leaves for i in index)]
    for load in loads:
        # A block's scale, or a byte of two fields, serves several steps.
        number, shared = bindings.constant_behind(load.attr), int(repeats_along(load, index[-2], shape[-2]))
        extents = replaced(shape, len(shape) - 2, d.ceildiv(shape[-2], shared))
        at = point(extents, "packed")
        first_sharer = replaced(at, len(at) - 2, at[-2] * shared)
        offset = Substitution(dict(zip(index, first_sharer, strict=True))).dim(load.dims[0])
        view = ConstantView.at(offset, at, extents)
        if number is None or view is None:
            return None
        buffer = bindings.packed(number, PlainPanels(view, width, batch_rank))
        sizes[buffer] = d.product(extents[batch_rank:-1]) * width
        is_fixed = extents[batch_rank:-1] == (dim(1),) * (len(shape) - batch_rank - 1)
        packed[load] = buffer[(ZERO if is_fixed else STEP // shared) * width + COLUMN]
    steps = dict(zip(index[batch_rank:-1], unflatten(STEP, shape[batch_rank:-1]), strict=True))
    element = Substitution(steps).expr(Substitution(rule=packed.get).expr(matrices[index]))
    if not sizes or any(i != 0 and i.symbol in element.leaves for i in index):
        return None
    sizes = dict(sorted(sizes.items(), key=lambda item: -int(item[1]) * item[0].dtype.bytes))
    return Panels(element, sizes, d.ceildiv(shape[-1], width), shape[:batch_rank], (dim(1),) * batch_rank)


def repeats_along(x: Expr, i: Dim, extent: Dim) -> Dim:
    """For how many neighbouring values of `i` it is the same: all in a broadcast, a few among grouped heads."""
    if i == 0 or i.symbol not in x.leaves:
        return extent
    size = extent.value or 0
    for count in (count for count in range(min(size // 2, _MAX_REPEATS), 1, -1) if size % count == 0):
        copy = d.counter("copy", count)
        if copy.symbol not in Substitution({i: d.counter("original", size // count) * count + copy}).expr(x).leaves:
            return dim(count)
    return dim(1)
