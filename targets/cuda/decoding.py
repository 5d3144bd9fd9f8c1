"""Attention for a few queries over a long KV cache. Warps share out the keys, and a second launch joins their parts.

Four lanes take a key, each some runs of its depth and of its features, so a warp reads eight keys at once.
"""

from __future__ import annotations

from functools import partial

from ...compiler.ir import dims as d
from ...compiler.ir.arithmetic import exp, fma, maximum
from ...compiler.ir.dims import Dim, Index
from ...compiler.ir.dtypes import DType
from ...compiler.ir.scalars import Expr
from ...compiler.kernel.ir import Buffer
from .attention_parts import LOWEST, ZERO, AttentionParts, base_of
from .gpus import Gpu
from .runs import Run, run_length
from .statements import WARP, GpuBuilder

FEW_QUERIES, MOST_FEATURES = 4, 256
_KEYS, _LANES = 8, 4
_WARPS_PER_MULTIPROCESSOR, _MOST_SPLITS = 16, 256
# A part has its weighted sums after these two.
_PEAK, _TOTAL, _SUMS = range(3)


def attend_in_splits(k: GpuBuilder, gpu: Gpu, parts: AttentionParts) -> None:
    queries, pitch = [*parts.heads, parts.rows], _SUMS + int(parts.features)
    wanted = _WARPS_PER_MULTIPROCESSOR * gpu.multiprocessors
    most = d.minimum(wanted // d.product(queries), d.ceildiv(parts.length, _KEYS), _MOST_SPLITS)
    splits = k.bind(d.maximum(most, 1), "splits")
    # Not sized by the cache's length, so that a step of a decoder needs no more memory than the step before.
    stored = k.scratch("parts", DType.f32, d.maximum(wanted, d.product(parts.heads) * FEW_QUERIES) * pitch)
    with k.teams(d.product(queries) * splits, WARP) as (item, lane):
        *head, row, split = k.locate(item, [*queries, splits])
        _attend_to_split(k, parts, tuple(head), row, split, splits, lane, k.pointer(stored, item * pitch))
    with k.teams(d.product(queries) * parts.features, WARP) as (item, lane):
        query, feature = k.locate(item, [d.product(queries), parts.features])
        own = k.pointer(stored, query * splits * pitch)
        peak, total, weighted = k.variable(LOWEST), k.variable(ZERO), k.variable(ZERO)
        with k.loop(lane, splits, WARP) as split:
            k.assign(peak, maximum(own[split * pitch + _PEAK], peak.value))
        base = k.let(base_of(k.across_warp("max", peak.value)))
        with k.loop(lane, splits, WARP) as split:
            shrink = k.let(exp(own[split * pitch + _PEAK] - base))
            k.assign(total, fma(own[split * pitch + _TOTAL], shrink, total.value))
            k.assign(weighted, fma(own[split * pitch + _SUMS + feature], parts.for_values(shrink), weighted.value))
        result = parts.normalised(k.across_warp("add", weighted.value), k.across_warp("add", total.value))
        with k.branch(d.equal(lane, 0)):
            *head, row = k.locate(query, queries)
            parts.store(tuple(head), row, feature, result)


def _attend_to_split(
    k: GpuBuilder, parts: AttentionParts, head: Index, row: Dim, split: Dim, splits: Dim, lane: Dim, part: Buffer
) -> None:
    which, quarter = k.locate(lane, [_KEYS, _LANES])
    length = run_length(parts.values.dtype)
    turns = int(d.ceildiv(parts.features, _LANES * length))
    peak, total, sums = k.variable(LOWEST), k.variable(ZERO), k.fill("sums", ZERO, turns * length)
    steps = d.ceildiv(parts.length, _KEYS)
    with k.loop(k.bind(steps * split // splits), k.bind(steps * (split + 1) // splits)) as step:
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

    highest = k.across_warp("max", peak.value, stride=_LANES)
    shrink = k.let(exp(peak.value - base_of(highest)))
    k.store(part, _PEAK, highest, d.equal(lane, 0))
    k.store(part, _TOTAL, k.across_warp("add", k.let(total.value * shrink), stride=_LANES), d.equal(lane, 0))
    shrink = parts.for_values(shrink)
    with k.nest([turns, length]) as (turn, i):
        feature = (turn * _LANES + quarter) * length + i
        weighted = k.across_warp("add", k.let(sums[turn * length + i] * shrink), stride=_LANES)
        k.store(part, _SUMS + feature, weighted, d.equal(which, 0) * d.less(feature, parts.features))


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
