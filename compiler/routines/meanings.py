"""What a routine computes, for a target that has a better algorithm for it than the routine's own kernel.

The target's kernel takes the same dense buffers: the operands, and then the results.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..ir.dims import Dim, Shape
from ..ir.scalars import Expr


@dataclass(frozen=True)
class Meaning:
    pass


@dataclass(frozen=True)
class Copy(Meaning):
    """The bits of `size` elements."""

    size: Dim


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


class Walker(Protocol):
    def leaf(self, row: Dim, tree: Dim) -> Expr:
        """Writes the walk of a row through a tree. The leaf is an unsigned integer as wide as a score."""

    def vote(self, leaf: Expr, target: Dim) -> Expr: ...


@dataclass(frozen=True)
class TreeEnsemble(Meaning):
    """Scores [rows, targets], each of which combines a vote from every tree.

    `walker` takes a kernel's builder and its buffers.
    """

    rows: Dim
    trees: int
    targets: int
    combiner: str
    walker: Callable[..., Walker]
