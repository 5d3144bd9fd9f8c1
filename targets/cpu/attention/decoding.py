"""Attention for a step of decoding, whose time goes into reading the KV cache.

So the cache is read where it lies, and once for all the queries that share it. It is cut into chunks, which threads
take by themselves and whose results are then merged. The cut depends on the length alone, and so do the bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import fma, is_nan, maximum, where
from ....compiler.ir.attention import Attention
from ....compiler.ir.dims import ZERO, Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.expansions.shortcuts import softmax_weight
from ....compiler.ir.indexing import flatten, point
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, const, find, identity_of, pick
from ....compiler.ir.substitution import Substitution, estimate
from ....compiler.kernel.builder import Lanes
from ....compiler.kernel.ir import Buffer
from ....compiler.lowering.group import Group
from ....compiler.lowering.loops import VIRTUAL_LANES
from ....compiler.lowering.maps import materialise
from ....compiler.lowering.storage import Strided
from ..gemm.formats import plain_schedule
from ..gemm.panels import repeats_along
from ..machines import Machine
from .softmax import LANES, exponentiate, inverse, store_scores

_MOST_TOKENS = 8
_CHUNK = 256
_CACHE_LINE = 64
_ZERO = const(0, DType.f32)
_LOWEST = float(np.finfo(np.float32).min)
# A query's result for a chunk has the sums of the values, and then these.
_PEAK, _TOTAL, _SHARE = range(3)


def has_few_queries(q: Elements, keys: Elements) -> Dim:
    """Too few to repay the packing of the keys. With as many keys as queries, there is no cache."""
    rows, (depth, length) = q.shape[-2], keys.shape[-2:]
    if rows == length or 1 in (depth, length):
        return ZERO
    return d.at_most(rows, _MOST_TOKENS * _rows_of_a_token(rows) if rows.value is None else 2 * _MOST_TOKENS)


def _rows_of_a_token(rows: Dim) -> int:
    """Heads that share their keys may have been made rows."""
    return max(estimate(rows, typical=1), 1)


def _sharing_heads(keys: Elements, values: Elements) -> int:
    """How many neighbours on the last axis of heads have the same keys and values."""
    if len(keys.shape) < 3:
        return 1
    counts = (repeats_along(x[point(x.shape)], point(x.shape)[-3], x.shape[-3]) for x in (keys, values))
    return math.gcd(*(count.value or 1 for count in counts))


class Decoding:
    """The queries of a KV head are numbered through its heads and their rows, and taken in tiles."""

    def __init__(self, group: Group, attention: Attention, operands: list[Elements], machine: Machine) -> None:
        self._group = group
        self._k = k = group.k
        self._attention = attention
        q, self._keys, self._values, *self._extras = operands
        *heads, self._rows, self._depth = q.shape
        self._length, self._features = self._values.shape[-2:]
        stored = Strided.behind(q)
        self._queries = stored if stored and stored.strides[-1] == 1 else materialise(k, q)

        self._sharing = _sharing_heads(self._keys, self._values)
        self._kv_heads = (*heads[:-1], *(extent // self._sharing for extent in heads[-1:]))
        self._count = self._sharing * self._rows
        self._schedule = plain_schedule(machine, DType.f32)
        usual = self._sharing * _rows_of_a_token(self._rows)
        self._height = math.ceil(usual / math.ceil(usual / self._schedule.mr))
        self._sums_per_query = self._schedule.mr * self._schedule.vectors // self._height

        self._chunks = k.bind(d.ceildiv(self._length, _CHUNK), "chunks")
        self._chunk = k.bind(d.round_up(d.ceildiv(self._length, d.maximum(self._chunks, 1)), LANES), "chunk")
        self._padded_count = d.round_up(self._count, self._height)
        self._width = d.round_up(self._features, VIRTUAL_LANES)
        self._pitch = self._width + VIRTUAL_LANES
        self._grid = (*self._kv_heads, self._chunks)
        self._results = k.scratch("chunks", DType.f32, d.product(self._grid) * self._padded_count * self._pitch)

    def write(self) -> None:
        k = self._k
        cycles = self._chunk * self._count * (self._depth + self._features) // self._schedule.lanes + 256
        with k.parallel(d.product(self._grid), cycles) as item:
            *kv_head, number = k.locate(item, self._grid)
            first = k.bind(number * self._chunk, "first")
            count = k.bind(d.clamp(self._length - first, 0, d.minimum(self._chunk, _CHUNK)), "count")
            with k.loop(0, self._count, self._height) as top:
                results = k.pointer(self._results, (item * self._padded_count + top) * self._pitch)
                self._attend(tuple(kv_head), top, first, count, results)
        grid = (*self._kv_heads, self._count)
        with k.parallel(d.product(grid), self._chunks * 32 + 32) as item:
            *kv_head, query = k.locate(item, grid)
            self._merge(tuple(kv_head), query)

    def _row(self, kv_head: Index, query: Dim) -> Index:
        """A query's index. A tile that is too tall repeats the last one."""
        k = self._k
        member, row = k.locate(k.bind(d.minimum(query, self._count - 1)), (self._sharing, self._rows))
        return (*self._head(kv_head, member), row)

    def _head(self, kv_head: Index, member: Dim = ZERO) -> Index:
        return (*kv_head[:-1], *(i * self._sharing + member for i in kv_head[-1:]))

    def _attend(self, kv_head: Index, top: Dim, first: Dim, count: Dim, results: Buffer) -> None:
        k = self._k
        weights = k.local("weights", DType.f32, self._height * _CHUNK)
        rows = [self._row(kv_head, top + number) for number in range(self._height)]
        queries = [k.pointer(self._queries.buffer, self._queries.offset((*row, ZERO))) for row in rows]
        self._multiply_keys(self._head(kv_head), queries, first, count, weights)
        with k.loop(0, self._height) as number:
            row = self._row(kv_head, top + number)
            self._weigh(
                row, first, count, k.pointer(weights, number * _CHUNK), k.pointer(results, number * self._pitch)
            )
        self._mix_values(self._head(kv_head), first, count, weights, results)

    def _multiply_keys(self, head: Index, queries: list[Buffer], first: Dim, count: Dim, products: Buffer) -> None:
        """Vectors lie along the depth. Their lanes are added up for many keys together, which needs few shuffles."""
        k, lane = self._k, d.lane(VIRTUAL_LANES)
        room = self._sums_per_query * self._schedule.lanes // VIRTUAL_LANES
        at_once = next((n for n in (4, 2) if n <= room), 1)
        parts = VIRTUAL_LANES // at_once
        partial = k.local("partial", DType.f32, len(queries) * parts * VIRTUAL_LANES)
        with k.loop(0, count, VIRTUAL_LANES) as start:
            with k.loop(0, parts) as part:
                wanted = first + start + part * at_once
                keys = [k.bind(d.minimum(wanted + n, self._length - 1), "key") for n in range(at_once)]
                for key in keys:
                    self._prefetch(self._values, head, key, -1)
                for number, sums in enumerate(self._partial_products(head, queries, keys)):
                    k.store(partial, (number * parts + part) * VIRTUAL_LANES + lane, _folded(sums, VIRTUAL_LANES))
            with k.loop(0, len(queries)) as query:
                vectors = [partial[(query * parts + part) * VIRTUAL_LANES + lane] for part in range(parts)]
                k.store(products, query * _CHUNK + start + lane, _folded(vectors, parts))

    def _partial_products(self, head: Index, queries: list[Buffer], keys: list[Dim]) -> list[list[Expr]]:
        k = self._k
        sums = [[k.variable(_ZERO, VIRTUAL_LANES, "product") for _ in keys] for _ in queries]
        for lanes in k.vectors(self._depth, VIRTUAL_LANES):
            rights = [k.let(lanes.guard(self._keys[*head, lanes.index, key], 0)) for key in keys]
            for query, totals in zip(queries, sums, strict=True):
                left = k.let(lanes.guard(query[lanes.index], 0))
                for right, total in zip(rights, totals, strict=True):
                    k.assign(total, fma(left, right, total.value))
        return [[total.value for total in totals] for totals in sums]

    def _weigh(self, row: Index, first: Dim, count: Dim, line: Buffer, result: Buffer) -> None:
        k, attention = self._k, self._attention
        peak = store_scores(k, line, count, lambda i: attention.score_at((*row, first + i), line[i], self._extras))
        k.store(result, self._width + _PEAK, peak)
        # A chunk may be masked whole where its row is not.
        total = exponentiate(k, attention, line, count, k.let(maximum(peak, _LOWEST)))
        k.store(result, self._width + _TOTAL, total)

    def _mix_values(self, head: Index, first: Dim, count: Dim, weights: Buffer, results: Buffer) -> None:
        k = self._k
        for columns in self._columns():
            sums = [[k.variable(_ZERO, x.index.width, "sum") for x in columns] for _ in range(self._height)]
            with k.loop(0, count) as key:
                self._prefetch(self._keys, head, first + self._chunk + key, -2)
                values = [k.let(x.guard(self._values[*head, first + key, x.index], 0)) for x in columns]
                for number, totals in enumerate(sums):
                    weight = k.let(weights[number * _CHUNK + key])
                    for value, total in zip(values, totals, strict=True):
                        k.assign(total, fma(weight, value, total.value))
            for number, totals in enumerate(sums):
                for lanes, total in zip(columns, totals, strict=True):
                    k.store(results, number * self._pitch + lanes.index, total.value)

    def _columns(self) -> Iterator[list[Lanes]]:
        """Loops over the features, with as many vectors at once as there are registers for."""
        lanes, features = self._schedule.lanes, self._features.value
        if features is None or features % lanes:
            yield from ([vector] for vector in self._k.vectors(self._features, VIRTUAL_LANES))
            return
        at_once = max(n for n in range(1, min(self._sums_per_query, 8) + 1) if features // lanes % n == 0)
        with self._k.loop(0, features, at_once * lanes) as start:
            yield [Lanes(start + n * lanes + d.lane(lanes), d.dim(1)) for n in range(at_once)]

    def _prefetch(self, x: Elements, head: Index, position: Dim, axis: int) -> None:
        """The features of one position, which lie along `axis`. Keys and values each fetch the other meanwhile."""
        general = d.symbol("any_position")
        index = (*head, general, ZERO) if axis == -1 else (*head, ZERO, general)
        for load in [load for load in find("load", x[index]) if general.symbol in load.leaves][:1]:
            if not find("load", load.dims[0]):
                offset = Substitution({general: position}).dim(load.dims[0])
                for feature in range(0, x.shape[axis].value or 1, _CACHE_LINE // load.attr.dtype.bytes)[:8]:
                    self._k.prefetch(load.attr, offset + feature)

    def _merge(self, kv_head: Index, query: Dim) -> None:
        """Each chunk's weights were relative to its own peak."""
        k, attention, step = self._k, self._attention, self._padded_count * self._pitch
        results = k.pointer(self._results, flatten(kv_head, self._kv_heads) * self._chunks * step + query * self._pitch)
        facts = k.pointer(results, self._width)
        peak = k.variable(identity_of("max", DType.f32))
        with k.loop(0, self._chunks) as chunk:
            k.assign(peak, maximum(peak.value, facts[chunk * step + _PEAK]))
        total = k.variable(_ZERO)
        with k.loop(0, self._chunks) as chunk:
            share = k.let(softmax_weight(facts[chunk * step + _PEAK] - peak.value))
            k.store(facts, chunk * step + _SHARE, share)
            k.assign(total, fma(share, facts[chunk * step + _TOTAL], total.value))
        factor = k.let(inverse(attention, total.value))
        row = self._row(kv_head, query)
        for lanes in k.vectors(self._features, VIRTUAL_LANES):
            sums = k.variable(_ZERO, lanes.index.width, "sum")
            with k.loop(0, self._chunks) as chunk:
                share = facts[chunk * step + _SHARE]
                share = where(is_nan(total.value), 0, share) if attention.zeroes_nans else share
                k.assign(sums, fma(share, results[chunk * step + lanes.index], sums.value))
            self._group.store((*row, lanes.index), sums.value * factor, lanes.mask)


def _folded(vectors: list[Expr], run: int) -> Expr:
    """Each vector has runs of `run` lanes to be summed. They become one vector, of as many more and shorter runs."""
    while len(vectors) > 1:
        run //= 2
        lows = [lane for lane in range(2 * VIRTUAL_LANES) if lane // run % 2 == 0]
        highs = [lane + run for lane in lows]
        vectors = [pick(lows, a, b) + pick(highs, a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
