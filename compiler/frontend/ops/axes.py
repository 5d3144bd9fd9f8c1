"""Axes that may be known only at run time. Their count fixes every rank, and they select among the extents.

With constant axes, every formula here folds to the plain answer.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.builder import check, refusal
from ...ir.dims import Dim, DimLike, Shape
from ...ir.graph import Value
from ...ir.primitives import Reshape
from .operands import from_end


class Axes:
    """Distinct axes of a tensor of this rank. `flags` has a 1 for each axis that is among them."""

    def __init__(self, axes: Value | Iterable[DimLike], rank: int) -> None:
        given = t.dims_of(axes) if isinstance(axes, Value) else d.shape_of(axes)
        for named in given:
            check(d.within(named + rank, 2 * rank), f"axis {{}} is out of range for rank {rank}", named)
        if len(given) > rank:
            raise refusal(f"it has {len(given)} axes, which is too many for rank {rank}")
        self.positions = [d.clamp(from_end(axis, d.dim(rank)), 0, rank - 1) for axis in given]
        counts = [d.total(d.equal(position, axis) for position in self.positions) for axis in range(rank)]
        for axis, count in enumerate(counts):
            check(d.at_most(count, 1), f"its axes name axis {axis} more than once")
        self.flags = [d.less(0, count) for count in counts]

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def constants(self) -> list[int] | None:
        return None if any(axis.value is None for axis in self.positions) else list(map(int, self.positions))

    def spread(self, values: Sequence[DimLike], others: Sequence[DimLike]) -> Shape:
        """One value for every axis of the tensor, from one for each of these and a default for each of the others."""
        pairs = list(zip(self.positions, values, strict=True))
        return tuple(
            d.total(d.equal(position, axis) * value for position, value in pairs) + (1 - flag) * other
            for axis, (flag, other) in enumerate(zip(self.flags, others, strict=True))
        )

    def squeeze(self, x: Value) -> Value:
        """The caller knows that these axes have an extent of 1."""
        places = self._places_of_others()
        return regroup(x, [_extent_at(place, places, x.shape) for place in range(x.rank - len(self))])

    def unsqueeze(self, x: Value) -> Value:
        extents = (_extent_at(place, range(x.rank), x.shape) for place in self._places_of_others())
        return regroup(x, [either(flag, 1, extent) for flag, extent in zip(self.flags, extents, strict=True)])

    def _places_of_others(self) -> list[Dim]:
        """For each axis, its number among those that are not these; or -1."""
        return [d.choose(flag, -1, axis - d.total(self.flags[:axis])) for axis, flag in enumerate(self.flags)]


def _one_of(*extents: Dim) -> Dim:
    """All but one are 0."""
    return d.maximum(*[extent for extent in extents if extent != 0] or [d.ZERO])


def _extent_at(wanted: DimLike, places: Iterable[DimLike], shape: Shape) -> Dim:
    return _one_of(*(d.equal(place, wanted) * extent for place, extent in zip(places, shape, strict=True)))


def either(condition: Dim, a: DimLike, b: DimLike) -> Dim:
    """One of two extents, as a single atom, since products of `dims.choose` grow exponentially."""
    return _one_of(condition * a, (1 - condition) * b)


def regroup(x: Value, shape: Iterable[DimLike]) -> Value:
    """A reshape that the caller knows to keep the size, even where that cannot be proved."""
    extents = d.shape_of(shape)
    return x if extents == x.shape else t.emit(Reshape(extents), x)


def around(shape: Shape, axis: Dim) -> tuple[Dim, Dim, Dim]:
    """The product of the extents before the axis, its own extent, and the product of those after it."""
    before = d.product(either(d.less(other, axis), extent, 1) for other, extent in enumerate(shape))
    after = d.product(either(d.less(axis, other), extent, 1) for other, extent in enumerate(shape))
    return before, _extent_at(axis, range(len(shape)), shape), after
