"""What a routine computes, for a target that has a better algorithm for it than the routine's own kernel.

The target's kernel takes the same dense buffers: the operands, and then the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir.dims import Dim, Shape
from ..ir.scalars import Expr
from ..kernel.builder import KernelBuilder
from ..kernel.ir import Buffer


@dataclass(frozen=True)
class Meaning:
    pass


@dataclass(frozen=True)
class PrefixScan(Meaning):
    """Running combinations along the middle axis of [outer, length, inner], in the type of `identity`."""

    outer: Dim
    length: Dim
    inner: Dim
    combine: Callable[[Expr, Expr], Expr]
    identity: Expr
    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class PartialSort(Meaning):
    """From integer keys [rows, length, width], the positions [rows, count] of the least, least first.

    Keys compare as words of `width` letters do, and the earlier of two equal ones comes first.
    """

    rows: Dim
    length: Dim
    width: Dim
    count: Dim


@dataclass(frozen=True)
class Compaction(Meaning):
    """From flags of `shape`, the indices [rank, count] of the true ones, in order."""

    shape: Shape
    count: Dim


@dataclass(frozen=True)
class OrderedScatter(Meaning):
    """From data of `size` elements, offsets and updates, a copy of the data with the updates applied in order.

    The updates are [groups, rows, columns], and only those of one group and column may collide. There is an offset
    for each of them or, `by_rows`, for the start of each row. A `combiner` of "none" overwrites.
    """

    size: Dim
    groups: Dim
    rows: Dim
    columns: Dim
    combiner: str
    by_rows: bool


@dataclass(frozen=True)
class TreeEnsemble(Meaning):
    """Scores [rows, targets], each of which combines a vote from every tree, in the order of the trees.

    `leaf` writes the walk of a row through a tree. `vote` is what that leaf gives to a target. Both get the buffers.
    """

    rows: Dim
    trees: int
    targets: int
    combiner: str
    leaf: Callable[[KernelBuilder, Sequence[Buffer], Dim, Dim], Expr]
    vote: Callable[[Sequence[Buffer], Expr, Dim], Expr]
