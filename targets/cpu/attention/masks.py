"""Finds the keys at either end of a row whose weights will be 0, so that their products need not be computed.

A mask is only data, so this is proved in the run: from the mask, and from a bound on the products. It changes no bit,
and a NaN or an infinity behind a mask still reaches the result if it should.
"""

from __future__ import annotations

from collections.abc import Callable

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import maximum, where
from ....compiler.ir.attention import PRODUCT, Attention
from ....compiler.ir.dims import Dim, Index
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import flatten
from ....compiler.ir.primitives import Elements
from ....compiler.ir.scalars import Expr, const, find, lift
from ....compiler.kernel.builder import KernelBuilder
from ....compiler.lowering.loops import VIRTUAL_LANES
from ....compiler.lowering.storage import Strided
from ....compiler.lowering.totals import across
from ..gemm.panels import Panels
from .softmax import LANES

# A score below the first has a weight of 0 if its row has one above the second.
_MASKED, LEAST_PEAK = -1000.0, -900.0
# With fewer, the search costs more than it is likely to save.
_LEAST_KEYS, _LEAST_QUERIES = 3 * LANES, 16
_MONOTONIC = {"add", "sub", "mul", "neg", "max", "min", "tanh"}


def may_mask(attention: Attention, q: Elements, keys: Elements) -> bool:
    is_large = q.shape[-2].high >= _LEAST_QUERIES and keys.shape[-1].high >= _LEAST_KEYS
    return is_large and len(find("read", attention.score)) > 1 and _is_monotonic(attention.score)


def _is_monotonic(score: Expr) -> bool:
    """In the product, so that its extremes lie at those of the product."""
    varying = [x for x in score.args if PRODUCT in find("read", x)]
    if score.op == "select":
        return score.args[0] not in varying and all(map(_is_monotonic, varying))
    if not varying:
        return True
    keeps_order = score.op in _MONOTONIC or (score.op == "div" and varying[0] is score.args[0])
    return keeps_order and len(varying) == 1 and _is_monotonic(varying[0])


class Masks:
    """`packed` has the keys and the values, each with the width of its panels."""

    def __init__(
        self, k: KernelBuilder, attention: Attention, operands: list[Elements], queries: Strided,
        packed: tuple[tuple[Panels, int], tuple[Panels, int]],
    ) -> None:  # fmt: skip
        self._k = k
        self._attention = attention
        self._queries = queries
        q, keys, _, *self._extras = operands
        self._heads = q.shape[:-2]
        self._depth, self._length = keys.shape[-2:]
        self._is_worthwhile = d.at_most(_LEAST_KEYS, self._length) * d.at_most(_LEAST_QUERIES, q.shape[-2])
        # For each head, the largest magnitude among its keys; or NaN, if a value is not finite.
        self._largest_keys = k.scratch("largest", DType.f32, d.product(self._heads))
        cycles = sum(panels.count * width for panels, width in packed) * self._depth // VIRTUAL_LANES
        with k.branch(self._is_worthwhile), k.parallel(d.product(self._heads), cycles) as item:
            head = k.locate(item, self._heads)
            key, value = (
                _largest_in_panels(k, panels, head, steps, width)
                for (panels, width), steps in zip(packed, keys.shape[-2:], strict=True)
            )
            k.store(self._largest_keys, item, key + value * 0)

    def unmasked(self, head: Index, first_row: Dim, rows: Dim, may_skip: Dim) -> tuple[Dim, Dim]:
        """The first key and the end of those that some rows may need. It cuts only between the softmax's vectors."""
        k = self._k
        vectors = d.ceildiv(self._length, LANES)
        first = k.variable(lift(0))
        end = k.variable(lift(vectors))
        with k.branch(self._is_worthwhile * may_skip):
            bound = self._bound(head, first_row, rows)
            with k.branch(bound < float("inf")), k.loop(0, 2) as is_front, k.repeat(vectors) as trip:
                k.break_if(end.value - first.value < 2)
                vector = k.position(where(lift(is_front, DType.bool), lift(trip), vectors - 1 - trip), vectors)
                k.break_if(self._has_weight(head, first_row, rows, vector, bound))
                k.assign(first, first.value + is_front)
                k.assign(end, end.value - (1 - is_front))
        start = k.position(first.value, vectors + 1) * LANES
        return k.bind(start, "start"), k.bind(
            d.minimum(k.position(end.value, vectors + 1) * LANES, self._length), "end"
        )

    def _bound(self, head: Index, first_row: Dim, rows: Dim) -> Expr:
        """No product of these rows has a larger magnitude, even after rounding."""
        k = self._k

        def include(add: Callable[[Expr], None]) -> None:
            with k.loop(first_row, first_row + rows) as row:
                for lanes in k.vectors(self._depth, VIRTUAL_LANES):
                    add(lanes.guard(self._queries.elements[*head, row, lanes.index], 0))

        largest = _largest(k, include) * self._largest_keys[flatten(head, self._heads)]
        return k.let(largest * lift(2 * self._depth, DType.f32))

    def _has_weight(self, head: Index, first_row: Dim, rows: Dim, vector: Dim, bound: Expr) -> Expr:
        k = self._k
        found = k.variable(const(0, DType.i32), LANES, "found")
        # A last vector that is short overlaps the one before it.
        keys = k.bind(d.maximum(d.minimum(vector * LANES, self._length - LANES), 0)) + d.lane(LANES)
        with k.loop(first_row, first_row + rows) as row:
            low, high = (self._attention.score_at((*head, row, keys), x, self._extras) for x in (-bound, bound))
            k.assign(found, where((low < _MASKED) & (high < _MASKED), found.value, 1))
        return across("max", found) > 0


def _largest_in_panels(k: KernelBuilder, panels: Panels, head: Index, steps: Dim, width: int) -> Expr:
    def include(add: Callable[[Expr], None]) -> None:
        with k.loop(0, panels.count) as number:
            panel = panels.panel(k, head, number)
            with k.loop(0, steps) as step:
                for lanes in k.vectors(width, VIRTUAL_LANES):
                    add(lanes.guard(panel.read(step, lanes.index), 0))

    return _largest(k, include)


def _largest(k: KernelBuilder, include: Callable[[Callable[[Expr], None]], None]) -> Expr:
    """The largest magnitude among the vectors that `include` adds. As integers, NaNs are the largest of all."""
    bits = k.variable(const(0, DType.i32), VIRTUAL_LANES, "largest")
    include(lambda x: k.assign(bits, maximum(bits.value, abs(x).bitcast(DType.i32))))
    return k.let(across("max", bits).bitcast(DType.f32))
