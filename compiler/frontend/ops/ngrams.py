"""Counting n-grams."""

from __future__ import annotations

import itertools

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, minimum, where
from ...ir.builder import refusal, require_table
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from ...ir.scalars import lift
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.lookups import position_in
from ...routines.tracing import LANES, routine
from ..registry import operator
from .operands import require_one_of

_NO_COLUMN = -1


class _Trie:
    """Over the numbers of words, where `unknown` is that of any other.

    Node w is the word w alone. The others follow in the order of their parents and then of their last words,
    so the children of a node are a run that can be searched.
    """

    def __init__(self, pool: list[int], unknown: int, starts: list[int], indexes: list[int]) -> None:
        grams: list[tuple[int, ...]] = []
        for length, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
            if not 0 <= start <= end <= len(pool) or (end - start) % length:
                raise refusal("its ngram_counts do not cut its pool into whole n-grams")
            grams += [tuple(pool[first : first + length]) for first in range(start, end, length)]
        if not grams or len(grams) != len(indexes) or not 0 <= min(indexes) <= max(indexes) < 2**31:
            raise refusal(f"it needs an index for each of its {len(grams)} n-grams, and none that is negative")
        longer = {gram[:length] for gram in grams for length in range(2, len(gram) + 1)}
        nodes = [*((word,) for word in range(unknown + 1)), *sorted(longer, key=lambda gram: (len(gram), gram))]
        numbers, columns = {gram: n for n, gram in enumerate(nodes)}, dict(zip(grams, indexes, strict=True))
        parents = [numbers.get(gram[:-1], -1) for gram in nodes]
        self._tables = (
            np.searchsorted(parents, np.arange(len(nodes) + 1)),
            [gram[-1] for gram in nodes],
            [columns.get(gram, _NO_COLUMN) for gram in nodes],
        )
        self.columns, self._depth = max(indexes) + 1, len(starts)

    def count(self, words: Value, lengths: range, max_skip: int) -> Value:
        width, longest = words.shape[-1], min(lengths[-1], self._depth)

        def count_ngrams(
            k: KernelBuilder, source: Buffer, runs: Buffer, last: Buffer, columns: Buffer, counts: Buffer
        ) -> None:
            def child(node: d.Dim, word: d.Dim) -> d.Dim:
                """Or -1."""
                low, high = (k.variable(runs[node + end].cast(DType.i64)) for end in (0, 1))
                found = k.variable(-1, hint="child")
                with k.repeat(32):
                    k.break_if(low.value >= high.value)
                    middle = k.bind((low.value + high.value) >> 1)
                    order = k.let(last[middle].cast(DType.i64) - word)
                    k.assign(found, where(equal(order, 0), lift(middle), found.value))
                    k.assign(low, where(order <= 0, lift(middle + 1), low.value))
                    k.assign(high, where(order >= 0, lift(middle), high.value))
                return k.bind(found.value)

            with k.parallel(d.product(words.shape[:-1]), self.columns + 50 * width) as row:
                sums, text = k.pointer(counts, row * self.columns), k.pointer(source, row * width)
                for lanes in k.vectors(self.columns, LANES):
                    k.store(sums, lanes.index, 0, lanes.mask)
                with k.loop(0, d.minimum(max_skip + 1, width)) as skip, k.loop(0, width) as start:
                    node = k.variable(text[start], hint="node")
                    with k.repeat(longest) as depth:
                        column = k.bind(columns[as_dim(node.value)])
                        # A single word has nothing to skip, so it counts once.
                        is_new = d.any_of(d.less(0, depth), d.equal(skip, 0))
                        with k.branch(d.at_most(0, column) * d.at_most(lengths[0], depth + 1) * is_new):
                            k.store(sums, column, sums[column] + 1)
                        following = start + (depth + 1) * (skip + 1)
                        k.break_if(d.at_most(width, following))
                        k.assign(node, child(k.bind(node.value), k.bind(text[following])))
                        k.break_if(node.value < 0)

        operands = [words, *(t.constant(table, DType.i32) for table in self._tables)]
        return routine(count_ngrams, operands, [TensorType(DType.f32, (*words.shape[:-1], d.dim(self.columns)))])[0]


@operator("TfIdfVectorizer", for_strings=True)
def tf_idf_vectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    pool_strings: list[str] | None = None,
    weights: list[float] | None = None,
) -> Value:
    require_one_of("mode", mode, ("TF", "IDF", "TFIDF"))
    pool = pool_strings if x.dtype is DType.string else pool_int64s
    if not pool or x.rank > 2 or not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise refusal("it needs a pool of its input's type, a rank of at most 2, and lengths that are in order")
    vocabulary, words = np.unique(np.array(pool, object if pool is pool_strings else np.int64), return_inverse=True)
    trie = _Trie(words.tolist(), len(vocabulary), ngram_counts, ngram_indexes)
    x = t.reshape(x if x.dtype is DType.string else t.cast(x, DType.i64), x.shape or [1])
    counts = trie.count(position_in(vocabulary, x), range(min_gram_length, max_gram_length + 1), max_skip_count)
    if mode == "TF":
        return counts
    if weights and len(weights) != len(ngram_indexes):
        raise refusal(f"it needs a weight for each of its {len(ngram_indexes)} n-grams")
    require_table(trie.columns, "its weights")
    scale = np.ones(trie.columns, np.float32)
    scale[ngram_indexes] = weights or 1
    return (minimum(counts, 1) if mode == "IDF" else counts) * t.constant(scale)
