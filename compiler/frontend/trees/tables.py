"""A forest as the tables that the kernel reads.

A row is first turned into unsigned *keys* that are ordered as its features are. A feature has a column of keys for
each way in which splits treat it: with NaN lowest, with NaN highest, or as the number of a category. Column 0 is 0.
Every comparison then becomes `key > threshold`, and its outcome is added to the position of the first child.

Siblings lie side by side: the table of nodes is [pair, field, 2]. A leaf reads column 0 and is its own first
child, so a walk can go on for more steps than it needs. Its threshold is then free to say what the leaf holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ...ir.builder import require_table
from .forest import Forest, Test


class Field(IntEnum):
    """From a node's position. Only forests with sets have the last two: see `Tables.sets`."""

    THRESHOLD = 0
    CHILD = 2
    COLUMN = 4
    SET = 6
    SET_MASK = 8


@dataclass(frozen=True)
class Tables:
    """The root of each tree is the first node of the pair with that number.

    `features` and `missing_keys` describe the columns that are compared, from column 1 on. After them comes a column
    for each of `categorical`, whose key is 1 more than the position in that row of `categories`, or 0 if it is none.
    A node also takes its second child if bit `SET + (key & SET_MASK)` of `sets` is 1.
    """

    nodes: np.ndarray
    features: np.ndarray
    missing_keys: np.ndarray
    categorical: np.ndarray
    categories: np.ndarray
    sets: np.ndarray

    @property
    def pair_words(self) -> int:
        return 2 * int(self.nodes.shape[1])


def key_type(real: np.dtype) -> np.dtype:
    return np.dtype(f"u{real.itemsize}")


def keys_of(numbers: np.ndarray) -> np.ndarray:
    """No number has the least key or the greatest, and both zeros have the same."""
    bits = (numbers + 0).view(key_type(numbers.dtype))
    sign = 1 << (8 * bits.itemsize - 1)
    return np.asarray(np.where(bits >= sign, ~bits, bits | sign))


def lay_out(forest: Forest, real: np.dtype, roots: np.ndarray) -> Tables:
    """For features of the type `real`. A leaf holds its value if there is one target, and else its number."""
    key, order = key_type(real), forest.reachable()
    tests, count = forest.tests[order], len(order)
    is_set = tests == Test.MEMBER
    holds_above = (tests == Test.GTE) | (tests == Test.GT) | is_set
    missing_is_high = forest.missing_holds[order] == holds_above
    compared, numbers = np.unique((2 * forest.features[order] + missing_is_high)[~is_set], return_inverse=True)
    categorical, category_numbers = np.unique(forest.features[order][is_set], return_inverse=True)
    categories, sets, offsets = _sets(forest, order[is_set], category_numbers, real)

    # A record for each split in `order`, and then one for each leaf.
    leaves, fields = forest.leaves, 5 if is_set.any() else 3
    records = np.zeros((count + len(leaves.values), 5), key)
    threshold, child, column, offset, mask = records[:count].T
    threshold[:] = np.where(is_set, np.iinfo(key).max, _thresholds(forest.thresholds[order], tests, real))
    child[:] = (len(roots) + np.arange(count)) * 2 * fields
    column[~is_set], column[is_set] = 1 + numbers, 1 + len(compared) + category_numbers
    offset[is_set], mask[is_set] = offsets, np.iinfo(key).max
    records[count:, 0] = leaves.values[:, 0].view(key) if leaves.targets == 1 else np.arange(len(leaves.values))

    siblings = np.where(holds_above[:, None], forest.children[order, ::-1], forest.children[order])
    references = np.concatenate([np.column_stack([roots, roots]), siblings])
    record_of = np.zeros(len(forest.tests) + len(leaves.values), np.int64)
    record_of[order], record_of[~np.arange(len(leaves.values))] = np.arange(count), np.arange(count, len(records))
    nodes = records[record_of[references], :fields]
    pairs, sides = np.nonzero(references < 0)
    nodes[pairs, sides, 1] = pairs * 2 * fields + sides
    missing_keys = (compared % 2).astype(key) * np.iinfo(key).max
    return Tables(nodes.swapaxes(1, 2).copy(), compared // 2, missing_keys, categorical, categories, sets)


def _thresholds(exact: np.ndarray, tests: np.ndarray, real: np.dtype) -> np.ndarray:
    """The greatest key on the lower side of each split, also where a threshold lies between two values of `real`."""
    with np.errstate(over="ignore"):
        nearest = exact.astype(real)
        below = np.nextafter(nearest, -np.inf)
    is_strict = (tests == Test.LT) | (tests == Test.GTE)
    lowered = np.where(np.where(is_strict, nearest >= exact, nearest > exact), below, nearest)
    keys = keys_of(lowered) - (is_strict & (exact == -np.inf))
    # No number passes a test against NaN.
    never = (np.iinfo(keys.dtype).max - 1) * (tests >= Test.GTE).astype(keys.dtype)
    return np.asarray(np.where(np.isnan(exact), never, keys))


def _sets(
    forest: Forest, splits: np.ndarray, columns: np.ndarray, real: np.dtype
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Each column's categories as sorted keys, with 0 for NaN; the bits of all sets; and where each split's start."""
    key = key_type(real)
    uses = [
        (column, forest.members[split], forest.missing_holds[split])
        for column, split in zip(columns, splits, strict=True)
    ]
    chosen: dict[tuple[int, frozenset[float], bool], np.ndarray] = {}
    known: list[set[int]] = [{0} for _ in range(columns.max(initial=-1) + 1)]
    for use in dict.fromkeys(uses):
        column, members, has_missing = use
        exact = np.array([*members], np.float64)
        with np.errstate(over="ignore"):
            nearest = exact.astype(real)
        chosen[use] = np.append(keys_of(nearest[nearest == exact]), np.zeros(int(has_missing), key))
        known[column].update(chosen[use].tolist())

    width = 1 << (max(map(len, known), default=1) - 1).bit_length()
    require_table(width * max(len(known), len(chosen) // 8), "its sets of categories")
    categories = np.full((len(known), width), np.iinfo(key).max, key)
    for row, keys in zip(categories, known, strict=True):
        row[: len(keys)] = np.array(sorted(keys), key)
    ends = np.cumsum([1, *(len(known[column]) + 1 for column, _, _ in chosen)])
    starts = dict(zip(chosen, ends.tolist(), strict=False))
    bits = np.zeros(ends[-1] + -ends[-1] % 32, bool)
    for use, found in chosen.items():
        bits[starts[use] + 1 + np.searchsorted(categories[use[0]], found)] = True
    return categories, np.packbits(bits, bitorder="little").view(np.uint32), [starts[use] for use in uses]
