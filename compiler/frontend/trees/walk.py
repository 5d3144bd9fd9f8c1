"""Evaluates a forest.

One walk is a chain of dependent loads, so several run side by side, without a branch: through one tree for
several rows, or through several trees for a row that is left over. Either way, a row's leaves are combined in the
order of the trees. Threads share out the rows; or, if those are too few, the trees.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, is_nan, where
from ...ir.builder import check
from ...ir.dims import Dim, Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.primitives import Elements
from ...ir.scalars import Expr, const, identity_of, lift, when
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import THREADS, Buffer, Variable
from ...routines.meanings import TreeEnsemble
from ...routines.tracing import routine
from .forest import Forest, Leaves, with_sets
from .tables import Field, Tables, key_type, lay_out

_WALKS = 8
# A tree is fetched once for a block of rows, whose keys should stay in the first level of cache.
_MAX_BLOCK = 128
_MIN_BLOCKS = 8
_BLOCKS_PER_THREAD = 4
# With fewer cycles than this in all, sharing out the trees costs more than it saves.
_LEAST_SHARED_CYCLES = 20_000
# Deeper trees are seldom balanced, so from here on it pays to see whether every walk has ended.
_BLIND_STEPS = 12


def evaluate(forest: Forest, x: Value) -> Value:
    """[rows, targets] from [rows, features], in the type of both the features and the leaves."""
    forest = with_sets(forest)
    leaves, trees, rows = forest.leaves, len(forest.roots), x.shape[0]
    padding = (0, -trees % _WALKS)
    tables = lay_out(forest, x.dtype.numpy, np.pad(forest.roots, padding, constant_values=-len(leaves.values)))
    depths = np.pad(forest.depths, padding).astype(np.uint32)
    row_cycles = 2 * int(depths.sum() + trees)
    keys = _keys(x, tables)

    def walker_of(k: KernelBuilder, all_keys: Buffer, *buffers: Buffer) -> _Walker:
        return _Walker(k, tables, leaves, int(depths.max(initial=0)), all_keys, keys.shape[1], *buffers)

    def forest_walk(k: KernelBuilder, *buffers: Buffer) -> None:
        walker = walker_of(k, *buffers)
        groups = len(depths) // _WALKS
        rows_by_blocks = rows
        if row_cycles * _WALKS >= _LEAST_SHARED_CYCLES:
            # Whether the blocks would leave half the threads idle.
            are_few = d.at_most(2 * d.ceildiv(rows, _WALKS), THREADS)
            are_worthwhile = d.at_most(_LEAST_SHARED_CYCLES, rows * row_cycles)
            rows_by_trees = k.bind(d.choose(are_few * are_worthwhile, rows, 0), "rows")
            walker.share_trees(rows_by_trees, groups, row_cycles)
            rows_by_blocks = k.bind(rows - rows_by_trees, "rows")
        walker.share_rows(rows_by_blocks, groups, row_cycles, trees)

    group_depths = depths.reshape(-1, _WALKS).max(axis=1)
    constants = [depths, group_depths, tables.nodes, tables.sets, leaves.first.astype(np.uint32), leaves.values]
    result = TensorType(x.dtype, (rows, d.dim(leaves.targets)))
    meaning = TreeEnsemble(rows, trees, leaves.targets, leaves.combiner, walker_of)
    return routine(forest_walk, [keys, *map(t.constant, constants)], [result], meaning)[0]


@dataclass(frozen=True)
class _Walker:
    k: KernelBuilder
    tables: Tables
    leaves: Leaves
    deepest: int
    keys: Buffer
    width: Dim
    steps: Buffer
    group_steps: Buffer
    nodes: Buffer
    sets: Buffer
    first_targets: Buffer
    values: Buffer
    scores: Buffer

    def share_rows(self, rows: Dim, groups: int, row_cycles: int, trees: int) -> None:
        k = self.k
        blocks = d.maximum(_MIN_BLOCKS, _BLOCKS_PER_THREAD * THREADS)
        block = k.bind(d.clamp(rows // (blocks * _WALKS) + 1, 1, _MAX_BLOCK // _WALKS) * _WALKS, "block")
        with k.parallel(d.ceildiv(rows, block), block * row_cycles) as item:
            first = k.bind(item * block)
            end = k.bind(d.minimum((item + 1) * block, rows))
            rest = k.bind(end - (end - first) % _WALKS)
            self._clear(first, end)
            with k.branch(d.less(first, rest)), k.loop(0, trees) as tree, k.loop(first, rest, _WALKS) as row:
                starts = [(tree, number * self.width) for number in range(_WALKS)]
                for number, leaf in enumerate(
                    self._walk(starts, k.pointer(self.keys, row * self.width), self.steps[tree])
                ):
                    self._collect(row + number, [leaf])
            with k.loop(0, groups) as group, k.loop(rest, end) as row:
                self._collect(row, self._walk_group(group, row))

    def share_trees(self, rows: Dim, groups: int, row_cycles: int) -> None:
        """The leaves are found in any order, and combined afterwards."""
        k = self.k
        found = k.scratch("leaves", self.nodes.dtype, groups * rows * _WALKS)
        with k.parallel(groups * rows, row_cycles // groups) as item:
            group = k.bind(item // d.maximum(rows, 1))
            for number, leaf in enumerate(self._walk_group(group, k.bind(item - group * rows))):
                k.store(found, item * _WALKS + number, leaf)
        with k.parallel(rows, groups * _WALKS * self.leaves.values.shape[1]) as row:
            self._clear(row, row + 1)
            with k.loop(0, groups) as group:
                self._collect(row, [found[(group * rows + row) * _WALKS + number] for number in range(_WALKS)])

    def leaf(self, row: Dim, tree: Dim) -> Expr:
        return self._walk([(tree, d.ZERO)], self.k.pointer(self.keys, row * self.width), self.steps[tree])[0]

    def vote(self, leaf: Expr, target: Dim) -> Expr:
        if self.leaves.targets == 1:
            return leaf.bitcast(self.scores.dtype)
        span, number = self.leaves.values.shape[1], self.k.bind(leaf.cast(DType.u32))
        column = target if span == self.leaves.targets else target - self.k.bind(self.first_targets[number])
        nothing = identity_of(self.leaves.combiner, self.scores.dtype)
        return when(d.within(column, span), self.values[number * span + column], nothing)

    def _clear(self, first_row: Dim, end_row: Dim) -> None:
        with self.k.loop(first_row * self.leaves.targets, end_row * self.leaves.targets) as position:
            self.k.store(self.scores, position, identity_of(self.leaves.combiner, self.scores.dtype))

    def _walk_group(self, group: Dim, row: Dim) -> list[Expr]:
        starts = [(group * _WALKS + number, d.dim(0)) for number in range(_WALKS)]
        return self._walk(starts, self.k.pointer(self.keys, row * self.width), self.group_steps[group])

    def _walk(self, starts: Sequence[tuple[Dim, Dim]], keys: Buffer, depth: Expr) -> list[Expr]:
        """From each tree with the row at that offset in `keys`. Returns what the leaves hold."""
        k, steps = self.k, self.k.bind(depth)
        walks = [(k.variable(lift(tree * self.tables.pair_words, DType.u32), hint="at"), row) for tree, row in starts]
        with k.loop(0, d.minimum(steps, _BLIND_STEPS)):
            for at, row in walks:
                self._step(at, keys, row)
        if self.deepest > _BLIND_STEPS:
            with k.repeat(d.maximum(steps - _BLIND_STEPS, 0)):
                columns = (self.nodes[as_dim(at.value) + Field.COLUMN] for at, _ in walks)
                k.break_if(equal(functools.reduce(operator.or_, columns), 0))
                for at, row in walks:
                    self._step(at, keys, row)
        return [self.nodes[k.bind(at.value) + Field.THRESHOLD] for at, _ in walks]

    def _step(self, at: Variable, keys: Buffer, row: Dim) -> None:
        k, node = self.k, self.k.bind(at.value)

        def field(which: Field) -> Expr:
            return self.nodes[node + which.value]

        key = k.let(keys[row + k.bind(field(Field.COLUMN).cast(DType.u32))])
        following = field(Field.CHILD).cast(DType.u32) + (key > field(Field.THRESHOLD)).cast(DType.u32)
        if len(self.tables.categorical):
            bit = k.let((field(Field.SET) + (key & field(Field.SET_MASK))).cast(DType.u32))
            following += (self.sets[as_dim(bit >> 5)] >> (bit & 31)) & 1
        k.assign(at, following)

    def _collect(self, row: Dim, held: Sequence[Expr]) -> None:
        k, leaves, span = self.k, self.leaves, self.leaves.values.shape[1]

        def combine(target: Dim, values: Sequence[Expr]) -> None:
            position = row * leaves.targets + target
            total = self.scores[position]
            for value in values:
                total = total.apply(leaves.combiner, total, value)
            k.store(self.scores, position, total)

        if leaves.targets == 1:
            combine(d.dim(0), [bits.bitcast(self.scores.dtype) for bits in held])
            return
        for leaf in [k.bind(number.cast(DType.u32)) for number in held]:
            first = d.dim(0) if span == leaves.targets else k.bind(self.first_targets[leaf])
            # Vectors without masks: one for each power of two in the span, after as many of 16 as fit.
            with k.loop(0, span // 16 * 16, 16) as start:
                combine(first + start + d.lane(16), [self.values[leaf * span + start + d.lane(16)]])
            for width in (8, 4, 2, 1):
                if span & width:
                    column = span // (2 * width) * 2 * width + d.lane(width)
                    combine(first + column, [self.values[leaf * span + column]])


def _keys(x: Value, tables: Tables) -> Value:
    """[rows, columns], as `tables` describes them."""
    rows, dtype = x.shape[0], DType.of(key_type(x.dtype.numpy))
    needed = int(np.concatenate([tables.features, tables.categorical]).max(initial=-1)) + 1
    check(d.at_most(needed, x.shape[1]), "its trees read {} features, but its input has {}", needed, x.shape[1])

    def key_of(number: Expr, missing: Expr | int) -> Expr:
        bits, sign = (number + 0).bitcast(dtype), 1 << (8 * dtype.bytes - 1)
        return where(is_nan(number), missing, where(bits >= sign, ~bits, bits | sign))

    def compared(index: Index, data: Elements, features: Elements, missing: Elements) -> Expr:
        return key_of(data[index[0], as_dim(features[index[1:]])], missing[index[1:]])

    def category(index: Index, data: Elements, features: Elements, known: Elements) -> Expr:
        key, position = key_of(data[index[0], as_dim(features[index[1:]])], 0), const(0, DType.u32)
        for power in reversed(range(tables.categories.shape[1].bit_length() - 1)):
            position += (known[index[1], as_dim(position) + (1 << power)] <= key).cast(DType.u32) << power
        return where(equal(known[index[1], as_dim(position)], key), position + 1, 0)

    parts = [t.full((rows, 1), 0, dtype)]
    if len(tables.features):
        operands = t.constant(tables.features, DType.u32), t.constant(tables.missing_keys)
        parts.append(t.generate(dtype, (rows, len(tables.features)), compared, x, *operands))
    if len(tables.categorical):
        operands = t.constant(tables.categorical, DType.u32), t.constant(tables.categories)
        parts.append(t.generate(dtype, (rows, len(tables.categorical)), category, x, *operands))
    return t.concat(parts, 1)
