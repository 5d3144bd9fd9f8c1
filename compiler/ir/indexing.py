"""Arithmetic on indices and shapes."""

from __future__ import annotations

from collections.abc import Sequence

from .dims import Dim, DimLike, Index, Shape, counter, dim, product, total
from .substitution import estimate


def point(shape: Shape, prefix: str = "i") -> Index:
    """The general index into `shape`: a symbol for each axis that has more than one position."""
    return tuple(dim(0) if extent == 1 else counter(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def strides_of(shape: Shape, innermost: int | None = None) -> Shape:
    """Dense strides: row-major, except that the axis `innermost` is moved to the end."""
    strides, step = [dim(0)] * len(shape), dim(1)
    for axis in reversed(axis_order(len(shape), innermost)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def axis_order(rank: int, innermost: int | None) -> list[int]:
    return sorted(range(rank), key=lambda axis: axis == innermost)


def dot(index: Sequence[DimLike], strides: Sequence[DimLike]) -> Dim:
    return total(i * stride for i, stride in zip(index, strides, strict=True))


def flatten(index: Sequence[DimLike], shape: Shape) -> Dim:
    return dot(index, strides_of(shape))


def unflatten(position: Dim, shape: Sequence[Dim]) -> Index:
    if len(shape) > 1 and shape[0] == 1:
        return (dim(0), *unflatten(position, shape[1:]))
    index = []
    for extent in reversed(shape[1:]):
        quotient = position // extent
        index.append(position - quotient * extent)
        position = quotient
    return (dim(0) if shape[0] == 1 else position, *reversed(index)) if shape else ()


def reindex(index: Index, source: Shape, target: Shape) -> Index:
    """The index into `target` of the element that a reshape takes from `source` at `index`.

    Runs of axes with equal products are mapped apart, so that axes which a reshape leaves alone stay simple.
    """
    result: list[Dim] = []
    while source and target:
        ends = {product(target[:n]): n for n in range(len(target), 0, -1)}
        cut = next((m for m in range(1, len(source)) if product(source[:m]) in ends), None)
        if cut is None:
            break
        end = ends[product(source[:cut])]
        result += unflatten(flatten(index[:cut], source[:cut]), target[:end])
        index, source, target = index[cut:], source[cut:], target[end:]
    return (*result, *unflatten(flatten(index, source), target))


def replaced(items: Sequence[Dim], axis: int, *new: DimLike) -> tuple[Dim, ...]:
    """`items` with any number of new ones in place of the one at `axis`."""
    return (*items[:axis], *map(dim, new), *items[axis + 1 :])


def aligned(shape: Shape, rank: int) -> Shape:
    """With extents of 1 before it, as a broadcast to that rank sees it."""
    return (dim(1),) * (rank - len(shape)) + shape


def contiguous_axis(offsets: Sequence[Dim], index: Index, shape: Shape) -> int | None:
    """The axis of `index` along which these accesses read the most adjacent elements; the later one in a tie."""
    axes = [axis for axis, i in enumerate(index) if i != 0]
    votes = dict.fromkeys(reversed(axes), 0)
    for offset in offsets:
        varying = [axis for axis in axes if index[axis].symbol in offset.leaves]
        for axis in varying:
            slope = offset.slope(index[axis].symbol)
            if slope is not None and slope.low >= 0 and slope.high == 1:
                votes[axis] += estimate(product(shape[axis] for axis in varying))
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None
