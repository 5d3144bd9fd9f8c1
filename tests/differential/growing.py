"""Grows a valid graph step by step. A step that would be invalid in any of the runs is undone."""

import contextlib
import functools
import math
import random
from dataclasses import replace

import numpy as np
from differential.data import is_float, sample
from differential.tensors import FLOAT32, INT64, RUNS, Extent, Tensor, onnx_type, size_of
from onnx import TensorProto, defs
from support import Graph

OPSET = 23
_MAX_ELEMENTS = 1 << 17
# Primes, and both sides of the widths of vectors and tiles.
SMALL, SIZES = (1, 2, 2, 3, 3, 4, 5), (1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 65)
STEPS = []


class Misfit(Exception):
    """The step does not suit the tensor."""


def need(condition):
    if not condition:
        raise Misfit


def step(weight=1, theme=None, cost=1):
    """Registers a function from the grower and a tensor to another tensor. Its theme's graphs take it more often."""

    def register(function):
        STEPS.append((function, weight, theme, cost))
        return function

    return register


@functools.cache
def _takes(op, dtype):
    """Whether ONNX allows it as the type of the first operand's elements."""
    return any(
        f"({TensorProto.DataType.Name(onnx_type(dtype)).lower()})" in x
        for x in defs.get_schema(op, OPSET).inputs[0].types
    )


class Grower:
    """`grower.Relu(x)` adds a node to the present graph, and gives a tensor like its first operand unless told."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.theme = self.pick(None, None, None, "image", "tokens")
        self.openness, self.has_empty_run = self.pick(0, 0.3, 0.6, 1), self.chance(0.25)
        self.g = self.outermost = Graph()
        self.feeds, self.pool, self.depth = [{} for _ in range(RUNS)], [], 0

    def __getattr__(self, op):
        def add(*operands, shape=None, dtype=None, **attributes):
            like = next((x for x in operands if isinstance(x, Tensor)), Tensor("", FLOAT32, []))
            need(not (operands and operands[0] is like) or _takes(op, like.dtype))
            names = getattr(self.g, op)(*(x.name if isinstance(x, Tensor) else x for x in operands), **attributes)
            results = [like.like(name, shape, dtype) for name in ([names] if isinstance(names, str) else names)]
            need(results[0].rank <= 6 and max(size_of(results[0].shape)) <= _MAX_ELEMENTS)
            return results[0] if isinstance(names, str) else results

        return add

    # Choices

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, x):
        need(x.rank)
        return self.rng.randrange(x.rank)

    def spelt(self, axis, rank):
        return self.pick(axis, axis - rank)

    def extent(self, sizes=SIZES, may_be_empty=True):
        if not self.chance(self.openness):
            return Extent(self.pick(*sizes))
        least = 0 if may_be_empty and self.has_empty_run and self.chance(0.5) else min(sizes)
        return Extent([least, *self.rng.choices(sizes, k=RUNS - 1)])

    # Operands

    def fed(self, arrays):
        """An input, with an array for each run."""
        shape, name = [Extent(sizes) for sizes in zip(*(x.shape for x in arrays), strict=True)], self.name("x")
        is_vague = self.chance(0.1 * self.openness)
        declared = [n.fixed if n.fixed is not None and not is_vague else self.pick(None, "n", "m") for n in shape]
        return self._input(name, shape, declared, arrays)

    def _input(self, name, shape, declared, arrays):
        for feeds, array in zip(self.feeds, arrays, strict=True):
            feeds[name] = array
        return Tensor(self.outermost.input(name, declared, arrays[0].dtype), arrays[0].dtype, shape)

    def fed_in_shape(self, arrays):
        """An input whose shape is always declared, as that of an operand which decides a rank must be."""
        shape = arrays[0].shape
        return self._input(self.name("x"), list(map(Extent, shape)), shape, arrays)

    def name(self, stem):
        return f"{stem}{next(Graph._serial)}"

    def input(self, shape, dtype, kind=None, scale=1):
        """Without a `kind`, the last two runs have ties and extremes."""
        need(max(size_of(shape)) <= _MAX_ELEMENTS)
        kinds = [kind] * RUNS if kind else ["plain"] * (RUNS - 2) + [self.pick("plain", "whole"), "wild"]
        shapes = [[Extent(n)[run] for n in shape] for run in range(RUNS)]
        seed = self.rng.randrange(100)
        return self.fed([sample(kind, dtype, sizes, scale, seed) for kind, sizes in zip(kinds, shapes, strict=True)])

    def weights(self, shape, dtype=FLOAT32, kind="plain", scale=1):
        """A constant, as a rule, if its shape is fixed."""
        sizes = [Extent(n).fixed for n in shape]
        if None in sizes or self.chance(0.08):
            return self.input(shape, dtype, kind, scale)
        need(math.prod(sizes) <= _MAX_ELEMENTS)
        return self.constant(sample(kind, dtype, sizes, scale, self.rng.randrange(100)))

    def constant(self, array):
        return Tensor(self.outermost.constant(array), array.dtype, list(map(Extent, array.shape)))

    def integers(self, values):
        """A vector of extents or the like: a constant, an input, or computed from the shapes of other tensors."""
        values = list(map(Extent, values))
        if all(n.fixed is not None for n in values) and self.chance(0.85):
            return self.constant(np.array([n.fixed for n in values], np.int64))
        if not values or self.chance(0.3):
            return self._fed_integers(values)
        return self.Concat(*map(self._integer, values), axis=0, shape=[len(values)])

    def _fed_integers(self, values):
        return self.fed_in_shape([np.array([n[run] for n in values], np.int64) for run in range(RUNS)])

    def _integer(self, value):
        known = [(x, axis) for x in self.pool for axis in range(x.rank)]

        def read(x, axis):
            if self.chance(0.5):
                return self.Shape(x, start=axis, end=axis + 1, shape=[1], dtype=INT64)
            return self.Gather(self.Shape(x, shape=[x.rank], dtype=INT64), [axis], shape=[1])

        if value.fixed is not None:
            return self.constant(np.array([value.fixed], np.int64))
        for x, axis in self.rng.sample(known, len(known)):
            extent = x.shape[axis]
            if (value - extent).fixed is not None:
                return read(x, axis) if value == extent else self.Add(read(x, axis), [(value - extent).fixed])
            for y, other in known:
                if extent * y.shape[other] == value:
                    return self.Mul(read(x, axis), read(y, other))
            if extent // 2 == value:
                return self.Div(read(x, axis), [2])
        return self._fed_integers([value])

    def indices(self, shape, extent, may_count_from_end=True):
        need(all(limit or not count for limit, count in zip(extent, size_of(shape), strict=True)))
        need(max(size_of(shape)) <= _MAX_ELEMENTS)
        rng, dtype = np.random.default_rng(self.rng.randrange(100)), INT64
        shape = list(map(Extent, shape))

        def draw(run, limit):
            return np.asarray(rng.integers(-limit * may_count_from_end, max(limit, 1), [n[run] for n in shape], dtype))

        if min(extent) and None not in [n.fixed for n in shape] and self.chance(0.5):
            return self.constant(draw(0, min(extent)))
        return self.fed([draw(run, limit) for run, limit in enumerate(extent)])

    def partner(self, x, dtype=None, kind=None):
        """A tensor that broadcasts to `x`: one from the graph, or a new one, whose extents may be 1 in some runs."""
        dtype = x.dtype if dtype is None else np.dtype(dtype)

        def fits(y):
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return y.rank <= x.rank and all(a in (1, b) for p, q in pairs for a, b in zip(p, q, strict=True))

        if not kind and (found := [y for y in self.pool if y.dtype == dtype and fits(y)]) and self.chance(0.5):
            return self.pick(*found)
        kept = x.shape[self.rng.randint(0, x.rank) if self.chance(0.4) else 0 :]
        shape = [self.pick(n, n, 1, self._sometimes_one(n) if self.chance(self.openness / 2) else n) for n in kept]
        return self.weights(shape, dtype, kind or "plain") if self.chance(0.6) else self.input(shape, dtype, kind)

    def _sometimes_one(self, extent):
        return Extent([self.pick(1, size) for size in extent])

    def cast(self, x, dtype):
        return x if x.dtype == dtype else self.Cast(x, to=onnx_type(dtype), dtype=dtype)

    def floats(self, x):
        return x if is_float(x.dtype) else self.cast(x, FLOAT32)

    def numbers(self, x):
        """In a type that sums and products take."""
        return x if is_float(x.dtype) or x.dtype in (np.int32, np.int64) else self.cast(x, np.int32)

    def reshape(self, x, shape):
        """In any of the spellings that are valid."""
        shape = list(map(Extent, shape))
        wanted, has_zero = list(shape), min(size_of(shape)) == 0
        if not has_zero:
            wanted = [0 if x.shape[n : n + 1] == [e] and self.chance(0.4) else e for n, e in enumerate(shape)]
            if shape and self.chance(0.5):
                wanted[self.rng.randrange(len(shape))] = -1
        return self.Reshape(x, self.integers(wanted), shape=shape, **{"allowzero": 1} if has_zero else {})

    def transpose(self, x, order):
        return self.Transpose(x, perm=order, shape=[x.shape[axis] for axis in order])

    # Growing

    def grow(self, x, keeps_type=False):
        """One more step from `x`, and what it cost."""
        weights = [
            weight * (1 if theme is None else 5 if theme == self.theme else 0.3) for _, weight, theme, _ in STEPS
        ]
        while True:
            ((function, _, _, cost),) = self.rng.choices(STEPS, weights)
            with contextlib.suppress(Misfit):
                return self.take(function, x, keeps_type), cost

    def take(self, function, x, keeps_type=False):
        """The step's result, which joins the pool. After a `Misfit`, the graph is as it was."""
        lists = self.g.nodes, self.outermost.inputs, self.outermost.initializers, self.pool
        lengths = list(map(len, lists))
        try:
            result = function(self, x)
            need(not keeps_type or replace(result, name=x.name) == x)
        except Misfit:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            raise
        self.pool.append(result)
        return result

    @contextlib.contextmanager
    def subgraph(self):
        """What is made inside can see the tensors around it, and is forgotten afterwards."""
        need(self.depth < 2)
        outer = self.g, self.pool, self.depth
        self.g, self.pool, self.depth = Graph(), list(self.pool), self.depth + 1
        try:
            yield self.g
        finally:
            self.g, self.pool, self.depth = outer

    def argument(self, x):
        """An input of the present subgraph."""
        return x.like(self.g.input(self.name("argument"), [None] * x.rank, x.dtype))
