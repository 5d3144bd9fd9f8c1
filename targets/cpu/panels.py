"""The right operand of a product, cut into panels of columns, so that a tile reads it in order.

Memory is laid out as [matrix, panel, depth, width], and the last panel is padded. An operand that is computed from
constants (widened, or dequantized) stays so: each constant gets this layout, and the tile computes the rest.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from operator import mul

from ...compiler.ir import dims as d
from ...compiler.ir.dims import ZERO, Dim, Index, Shape, dim
from ...compiler.ir.indexing import flatten, point, replaced, unflatten
from ...compiler.ir.primitives import Elements
from ...compiler.ir.scalars import Expr, find, when
from ...compiler.ir.substitution import Substitution
from ...compiler.ir.types import TensorType
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import Buffer
from ...compiler.lowering.group import Group
from ...compiler.lowering.maps import materialise
from ...compiler.lowering.storage import linear_parts
from .packing import StridedPanels

# The general position within a panel.
_STEP, _COLUMN = d.symbol("panel_step"), d.symbol("panel_column")
_MAX_REPEATS = 256


@dataclass(frozen=True)
class Panel:
    """`element` is at the general position. `start` is its largest buffer."""

    element: Expr
    start: Buffer

    @staticmethod
    def stored(buffer: Buffer, width: int) -> Panel:
        return Panel(buffer[_STEP * width + _COLUMN], buffer)

    def read(self, step: Dim, columns: Dim) -> Expr:
        return Substitution({_STEP: step, _COLUMN: columns}).expr(self.element)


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

    @property
    def is_computed(self) -> bool:
        return self.element.op != "load"

    @property
    def bytes(self) -> Dim:
        """Of one panel, in the largest buffer."""
        buffer, size = next(iter(self.sizes.items()))
        return size * buffer.dtype.bytes

    def panel(self, k: KernelBuilder, batch: Index, number: Dim) -> Panel:
        """Axes that `batch` leaves out at the end have only one matrix."""
        which = [ZERO if n == 1 else i // r for i, n, r in zip(batch, self.distinct, self.repeats, strict=False)]
        position = flatten(which, self.distinct[: len(which)]) * self.count + number
        moved = {buffer: k.pointer(buffer, position * size) for buffer, size in self.sizes.items()}
        rebase = Substitution(rule=lambda x: moved[x.attr][x.dims[0]] if x.op == "load" and x.attr in moved else None)
        return Panel(rebase.expr(self.element), next(iter(moved.values())))


def panels_of(group: Group, matrices: Elements, width: int, depth_rank: int = 1) -> Panels:
    """Of [*batch, *depth, columns]: at compile time if they are made of constants, and else in each run."""
    split = len(matrices.shape) - depth_rank - 1
    return _from_constants(group, matrices, width, split) or _copied(group.k, matrices, width, split)


def _copied(k: KernelBuilder, matrices: Elements, width: int, split: int) -> Panels:
    index, (*depth, columns) = point(matrices.shape), matrices.shape[split:]
    batch = list(zip(index[:split], matrices.shape, strict=False))
    repeats = tuple(_repeats(matrices[index], i, extent) for i, extent in batch)
    distinct = d.shape_of(1 if r == extent else extent // r for (_, extent), r in zip(batch, repeats, strict=True))

    def element(at: Index) -> Expr:
        column = at[split] * width + at[-1]
        value = matrices[*map(mul, at, repeats), *at[split + 1 : -1], column]
        # Only the last panel needs masks, which make a strided load a slow gather.
        return when(d.at_most((at[split] + 1) * width, columns), value, when(d.less(column, columns), value, 0))

    count = d.ceildiv(columns, width)
    copy = materialise(k, Elements(TensorType(matrices.type.dtype, (*distinct, count, *depth, dim(width))), element))
    sizes = {copy.buffer: d.product(depth) * width}
    return Panels(Panel.stored(copy.buffer, width).element, sizes, count, distinct, repeats)


def _from_constants(group: Group, matrices: Elements, width: int, split: int) -> Panels | None:
    shape, index = matrices.shape, point(matrices.shape)
    if matrices.type.size.value is None:
        return None
    packed: dict[Expr, Expr] = {}
    sizes: dict[Buffer, Dim] = {}
    loads = [x for x in find("load", matrices[index]) if any(i != 0 and i.symbol in x.leaves for i in index)]
    for load in loads:
        # A block's scale, or a byte of two codes, serves several steps.
        number, shared = group.constant_behind(load.attr), int(_repeats(load, index[-2], shape[-2]))
        extents = replaced(shape, len(shape) - 2, d.ceildiv(shape[-2], shared))
        at = point(extents, "packed")
        offset = Substitution(dict(zip(index, replaced(at, len(at) - 2, at[-2] * shared), strict=True))).dim(
            load.dims[0]
        )
        parts = linear_parts(offset, at)
        if number is None or parts is None or any(part.value is None for part in (parts[0], *parts[1])):
            return None
        packing = StridedPanels(int(parts[0]), tuple(map(int, extents)), tuple(map(int, parts[1])), split, width)
        buffer = group.packed(number, packing)
        sizes[buffer] = d.product(extents[split:-1]) * width
        is_fixed = extents[split:-1] == (dim(1),) * (len(shape) - split - 1)
        packed[load] = buffer[(ZERO if is_fixed else _STEP // shared) * width + _COLUMN]
    steps = dict(zip(index[split:-1], unflatten(_STEP, shape[split:-1]), strict=True))
    element = Substitution(steps).expr(Substitution(rule=packed.get).expr(matrices[index]))
    if not sizes or any(i != 0 and i.symbol in element.leaves for i in index):
        return None
    sizes = dict(sorted(sizes.items(), key=lambda item: -int(item[1]) * item[0].dtype.bytes))
    return Panels(element, sizes, d.ceildiv(shape[-1], width), shape[:split], (dim(1),) * split)


def _repeats(x: Expr, i: Dim, extent: Dim) -> Dim:
    """For how many neighbouring values of `i` it is the same: all in a broadcast, a few among grouped heads."""
    if i == 0 or i.symbol not in x.leaves:
        return extent
    size = extent.value or 0
    for count in (count for count in range(min(size // 2, _MAX_REPEATS), 1, -1) if size % count == 0):
        copy = d.counter("copy", count)
        if copy.symbol not in Substitution({i: d.counter("original", size // count) * count + copy}).expr(x).leaves:
            return dim(count)
    return dim(1)
