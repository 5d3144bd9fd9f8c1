"""Reading a few neighbouring elements of an operand: with wide loads where memory allows, else one load for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...compiler.ir import dims as d
from ...compiler.ir.dims import Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.integers import exact_dim
from ...compiler.ir.scalars import Expr, const, find, when
from ...compiler.ir.substitution import Substitution
from ...compiler.kernel.ir import Buffer
from .statements import RUN_BYTES, GpuBuilder

_WORD_BYTES = 4


def run_length(dtype: DType) -> int:
    return RUN_BYTES // dtype.bytes


def unwidened(x: Expr, dtype: DType) -> Expr:
    """As `dtype`, without the way there and back if it was read as that."""
    source = x
    while source.op == "cast" and source.dtype is dtype.compute and source.args[0].dtype in (dtype, dtype.compute):
        source = source.args[0]
    return source if source.dtype is dtype else x.cast(dtype)


@dataclass(frozen=True)
class Span:
    """The `count` elements that one load covers in a run. `start` is a multiple of `count`."""

    buffer: Buffer
    start: Dim
    count: int

    @staticmethod
    def of(load: Expr, lane: Dim) -> Span | None:
        (offset,) = load.dims
        start = Substitution({lane: 0}).dim(offset)
        within = offset - start
        count = within.high + 1
        is_aligned = within.leaves <= lane.leaves and within.low == 0 and count.bit_count() == 1 and start % count == 0
        return Span(load.attr, start, count) if is_aligned and count <= lane.high + 1 else None


class Run:
    """`length` elements from `first`, which is a multiple of it. They are 0 from `end` on, or all where `mask` is 0.

    `fetch` only loads, and `at` does the prologue's arithmetic, so that work between the two hides the wait.
    """

    def __init__(
        self, k: GpuBuilder, element: Callable[[Dim], Expr], first: Dim, length: int, end: Dim, mask: Dim
    ) -> None:
        self._k, self._element, self._first, self._end, self._mask = k, element, first, end, mask
        self._length, self._lane = length, d.lane(length)
        self._value = element(first + self._lane)
        self.is_stored = mask * d.less(first, end)
        self._zero = self._padding = const(0, self._value.dtype)
        if self._value.op == "when":
            condition, value, padding = self._value.args
            guard = exact_dim(condition)
            if guard is not None and guard.width == padding.width == 1:
                self._value = value
                self._padding = padding if padding is self._zero else when(self.is_stored, padding, 0)
                self.is_stored *= guard
        self._spans = self._find_spans() if end % length == 0 else None
        self._fetched: dict[Expr, Expr] = {}

    def _find_spans(self) -> dict[Expr, Span] | None:
        """None if a load is guarded, or depends on another, or is scattered."""
        loads = find("load", self._value)
        spans = {load: span for load in loads if (span := Span.of(load, self._lane)) and not find("load", span.start)}
        return spans if len(spans) == len(loads) and not find("when", self._value) else None

    def as_stored(self, dtype: DType) -> Span | None:
        """Where it lies, if memory holds just these elements in that type."""
        load = unwidened(self._value, dtype)
        span = (self._spans or {}).get(load)
        is_plain = span and load.dims[0] == span.start + self._lane and self._padding is self._zero
        return span if is_plain else None

    def fetch(self, dtype: DType) -> None:
        """Elements that have to be read one by one are kept as `dtype`."""
        k = self._k
        if self._spans is None:
            self._elements = k.local("run", dtype, self._length)
            with k.loop(0, self._length) as i:
                is_inside = self._mask * d.less(self._first + i, self._end)
                k.store(self._elements, i, when(is_inside, unwidened(self._element(self._first + i), dtype), 0))
            return
        copies = {load: k.local("run", load.dtype, span.count) for load, span in self._spans.items()}
        for is_stored in k.either(self.is_stored):
            for load, span in self._spans.items():
                if is_stored and span.count * load.dtype.bytes >= _WORD_BYTES:
                    k.move(copies[load], 0, span.buffer, span.start, span.count)
                else:
                    with k.loop(0, span.count) as i:
                        k.store(copies[load], i, span.buffer[span.start + i] if is_stored else 0)
        self._fetched = {load: copies[load][load.dims[0] - span.start] for load, span in self._spans.items()}

    def at(self, position: d.DimLike) -> Expr:
        """After `fetch`. In the compute type."""
        if self._spans is None:
            return self._elements[position].cast(self._elements.dtype.compute)
        value = Substitution({self._lane: position}).expr(Substitution(rule=self._fetched.get).expr(self._value))
        source = value
        while source.op == "cast":
            source = source.args[0]
        is_zero_if_not_stored = source.op == "load" and self._padding is self._zero
        return value if is_zero_if_not_stored else when(self.is_stored, value, self._padding)
