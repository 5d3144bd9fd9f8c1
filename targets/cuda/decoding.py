"""Attention for a few queries over a long KV cache. Warps share out the keys.

Four lanes take a key, each some runs of its depth and of its features, so a warp reads eight keys at once.
"""

from __future__ import annotations

from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import exp, fma, maximum
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr
from .attention_parts import LOWEST, ZERO, AttentionParts, base_of
from .gpus import Gpu
from .key_splits import PEAK, SUMS, TOTAL, KeySplits
from .runs import Run, run_length
from .statements import WARP, GpuBuilder

FEW_QUERIES, MOST_FEATURES = 4, 256
_KEYS, _LANES = 8, 4
_WARPS_PER_MULTIPROCESSOR, _MOST_SPLITS = 16, 256


def attend_in_splits(k: GpuBuilder, gpu: Gpu, parts: AttentionParts) -> None:
    queries, wanted = [*parts.heads, parts.rows], _WARPS_PER_MULTIPROCESSOR * gpu.multiprocessors
    most = d.minimum(wanted // d.product(queries), d.ceildiv(parts.length, _KEYS), _MOST_SPLITS)
    # Not sized by the cache's length, so that a step of a decoder needs no more memory than the step before.
    splits = KeySplits(parts, d.maximum(most, 1), d.maximum(wanted, d.product(parts.heads) * FEW_QUERIES))
    with k.teams(d.product(queries) * splits.count, WARP) as (item, lane):
        *head, row, split = k.locate(item, [*queries, splits.count])
        _attend_to_split(k, parts, tuple(head), row, split, splits, lane)
    splits.join(WARP)


def _attend_to_split(
    k: GpuBuilder, parts: AttentionParts, head: Index, row: Dim, split: Dim, splits: KeySplits, lane: Dim
) -> None:
    which, quarter = k.locate(lane, [_KEYS, _LANES])
    length = run_length(parts.values.dtype)
    turns = int(d.ceildiv(parts.features, _LANES * length))
    peak, total, sums = k.variable(LOWEST), k.variable(ZERO), k.fill("sums", ZERO, turns * length)
    with k.loop(*splits.steps(split, _KEYS)) as step:
        key = step * _KEYS + which
        score = k.let(parts.score(head, row, key, _product(k, parts, head, row, key, quarter)))
        higher = k.let(maximum(score, peak.value))
        weight, shrink = (k.let(exp(x - base_of(higher))) for x in (score, peak.value))
        k.assign(peak, higher)
        k.assign(total, fma(total.value, shrink, weight))
        weight, shrink = map(parts.for_values, (weight, shrink))
        with k.loop(0, turns) as turn:
            first, is_key = (turn * _LANES + quarter) * length, d.less(key, parts.length)
            run = Run(
                k, lambda feature: parts.values.element(head, feature, key), first, length, parts.features, is_key
            )
            run.fetch(DType.f32)
            with k.loop(0, length) as i:
                k.store(sums, turn * length + i, fma(weight, run.at(i), sums[turn * length + i] * shrink))

    part = splits.part(head, row, split)
    highest = k.across_warp("max", peak.value, stride=_LANES)
    shrink = k.let(exp(peak.value - base_of(highest)))
    k.store(part, PEAK, highest, d.equal(lane, 0))
    k.store(part, TOTAL, k.across_warp("add", k.let(total.value * shrink), stride=_LANES), d.equal(lane, 0))
    shrink = parts.for_values(shrink)
    with k.nest([turns, length]) as (turn, i):
        feature = (turn * _LANES + quarter) * length + i
        weighted = k.across_warp("add", k.let(sums[turn * length + i] * shrink), stride=_LANES)
        k.store(part, SUMS + feature, weighted, d.equal(which, 0) * d.less(feature, parts.features))


def _product(k: GpuBuilder, parts: AttentionParts, head: Index, row: Dim, key: Dim, quarter: Dim) -> Expr:
    length, depth = run_length(parts.keys.dtype), parts.keys.depth
    product = k.variable(ZERO, hint="product")
    with k.loop(0, d.ceildiv(depth, _LANES * length)) as turn:
        first = (turn * _LANES + quarter) * length
        a = Run(k, partial(parts.queries.element, head, row), first, length, depth, d.dim(1))
        b = Run(k, partial(parts.keys.element, head, key), first, length, depth, d.less(key, parts.length))
        a.fetch(DType.f32)
        b.fetch(DType.f32)
        with k.loop(0, length) as i:
            k.assign(product, fma(a.at(i), b.at(i), product.value))
    return k.across_warp("add", product.value, _LANES)
