"""The form that every tree operator is read into."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from ...ir.builder import refusal, require_table
from ...ir.dtypes import DType
from ...ir.lazy import cached_property
from ...ir.scalars import identity_of

# Far beyond any training, but exporters spell a set of categories as a chain of splits.
_MAX_DEPTH = 10_000


class Test(IntEnum):
    """Numbered as TreeEnsemble numbers them."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6


@dataclass(frozen=True)
class Leaves:
    """Each leaf combines its row of `values` into as many adjacent targets, from its `first` on."""

    first: np.ndarray
    values: np.ndarray
    targets: int
    combiner: str

    @staticmethod
    def of(
        count: int, leaves: np.ndarray, targets: np.ndarray, weights: np.ndarray, target_count: int, combiner: str
    ) -> Leaves:
        """From any number of weights for each leaf. One more leaf is added, which changes nothing."""
        if target_count < 1 or np.any((targets < 0) | (targets >= target_count)):
            raise refusal(f"a leaf is for none of its {target_count} targets or classes")
        first = np.full(count + 1, target_count - 1)
        np.minimum.at(first, leaves, targets)
        span = int((targets - first[leaves]).max(initial=0)) + 1
        first = np.minimum(first, target_count - span)
        require_table((count + 1) * span, "its leaves")
        values = np.full((count + 1, span), identity_of(combiner, DType.of(weights.dtype)).attr)
        combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[combiner]
        combine.at(values, (leaves, targets - first[leaves]), weights)
        return Leaves(first, values, target_count, combiner)


@dataclass(frozen=True)
class Forest:
    """Most arrays have an entry for each split. A reference is the number of a split, or the `~` of a leaf's.

    `children` holds the references for a test that holds and for one that fails. Subtrees may be shared.
    `members` has the set of each split that tests for membership.
    """

    roots: np.ndarray
    features: np.ndarray
    tests: np.ndarray
    thresholds: np.ndarray
    missing_holds: np.ndarray
    children: np.ndarray
    members: dict[int, frozenset[float]]
    leaves: Leaves

    @cached_property
    def levels(self) -> list[np.ndarray]:
        """The splits by their height: first those with two leaves."""
        waiting, levels = np.arange(len(self.children)), list[np.ndarray]()
        is_done = np.arange(len(waiting) + 1) == len(waiting)
        below = np.maximum(self.children, -1)
        while len(waiting):
            is_ready = is_done[below[waiting]].all(axis=1)
            if not is_ready.any():
                raise refusal("one of its trees has a cycle")
            if len(levels) == _MAX_DEPTH:
                raise refusal(f"one of its trees is over {_MAX_DEPTH:,} deep")
            levels.append(waiting[is_ready])
            is_done[levels[-1]], waiting = True, waiting[~is_ready]
        return levels

    @property
    def depths(self) -> np.ndarray:
        """Of each tree."""
        heights = np.zeros(len(self.children) + 1, np.int64)
        for height, splits in enumerate(self.levels, 1):
            heights[splits] = height
        return np.asarray(heights[np.maximum(self.roots, -1)])

    def reachable(self) -> np.ndarray:
        """The splits that a row can come to, tree by tree and breadth first, so that the busiest lie together."""
        count = len(self.children)
        never = (len(self.roots) + 1) * (count + 1)
        rank = np.full(count + 1, never)
        np.minimum.at(rank, np.maximum(self.roots, -1), np.arange(len(self.roots)) * (count + 1))
        for splits in reversed(self.levels):
            np.minimum.at(rank, np.maximum(self.children[splits], -1).ravel(), np.repeat(rank[splits] + 1, 2))
        return np.argsort(rank[:-1], kind="stable")[: np.count_nonzero(rank[:-1] < never)]


def with_sets(forest: Forest) -> Forest:
    """Makes each test for equality one for membership, and joins chains of them.

    Exporters spell a categorical split as a chain with a link for each category, all with copies of one subtree.
    """
    is_unequal = forest.tests == Test.NEQ
    if not np.any(is_unequal | (forest.tests == Test.EQ)):
        return forest
    # NaN is unequal to everything, whatever the split says of missing values.
    missing = (forest.missing_holds & ~is_unequal).tolist()
    children = np.where(is_unequal[:, None], forest.children[:, ::-1], forest.children).tolist()
    tests = np.where(forest.tests >= Test.EQ, Test.MEMBER, forest.tests)
    features, kinds, thresholds = forest.features.tolist(), tests.tolist(), forest.thresholds.tolist()
    contents = np.column_stack([forest.leaves.first, forest.leaves.values])
    _, examples, numbers = np.unique(contents, axis=0, return_index=True, return_inverse=True)
    # Indexed by reference: equal subtrees get the same one.
    same = [*range(len(kinds)), *(~examples[numbers.ravel()])[::-1].tolist()]
    members: dict[int, frozenset[float]] = {}
    seen: dict[object, int] = {}
    for split in np.concatenate(forest.levels).tolist():
        yes, no = (same[child] for child in children[split])
        operand = thresholds[split]
        if kinds[split] == Test.MEMBER:
            operand = forest.members.get(split, frozenset([operand]))
            if no in members and features[no] == features[split] and children[no][0] == yes:
                operand, missing[split], no = operand | members[no], missing[split] or missing[no], children[no][1]
            members[split] = operand
        children[split] = [yes, no]
        same[split] = seen.setdefault((features[split], kinds[split], operand, missing[split], yes, no), split)
    return replace(forest, tests=tests, missing_holds=np.array(missing), children=np.array(children), members=members)
