"""Tree ensembles. A thread takes one row through one tree, and then a warp combines the votes for each score."""

from __future__ import annotations

from ....compiler.ir import dims as d
from ....compiler.ir.dtypes import DType
from ....compiler.ir.scalars import identity_of
from ....compiler.kernel.ir import Buffer
from ....compiler.routines.meanings import TreeEnsemble
from ..statements import WARP, GpuBuilder

# Rows go in bands, so that their leaves stay in the GPU's cache.
_LEAVES_IN_A_BAND = 1 << 22


def write_forest(k: GpuBuilder, forest: TreeEnsemble, *buffers: Buffer) -> None:
    scores = buffers[-1]
    walker = forest.walker(k, *buffers)
    band = max(_LEAVES_IN_A_BAND // max(forest.trees, 1), 1)
    team = WARP if forest.trees > WARP // 2 else 1
    leaves = k.scratch("leaves", DType[f"u{8 * scores.dtype.bytes}"], d.minimum(forest.rows, band) * forest.trees)
    with k.loop(0, forest.rows, band) as first:
        rows = k.bind(d.clamp(forest.rows - first, 0, band), "rows")
        # The threads of a warp share a tree, so they read the same nodes near its root, and end at about one depth.
        with k.teams(forest.trees * rows, 1) as (item, _):
            tree, row = k.locate(item, [forest.trees, rows])
            k.store(leaves, row * forest.trees + tree, walker.leaf(first + row, tree))
        with k.teams(rows * forest.targets, team) as (item, member):
            row, target = k.locate(item, [rows, forest.targets])
            total = k.variable(identity_of(forest.combiner, scores.dtype), hint="total")
            with k.loop(member, forest.trees, team) as tree:
                vote = walker.vote(k.let(leaves[row * forest.trees + tree]), target)
                k.assign(total, vote.apply(forest.combiner, total.value, vote))
            score = k.across_warp(forest.combiner, total.value, team)
            k.store(scores, first * forest.targets + item, score, d.equal(member, 0))
