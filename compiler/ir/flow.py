"""Building branches and loops, and finding the types that flow out of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from . import sequences
from .boxes import boxed, content_type, rank_of
from .builder import append, check, fresh_symbol, inside, new_region, refusal
from .control import Box, If, Loop, Yield
from .dims import Dim, Symbol, any_of, dim, equal, maximum
from .dtypes import DType
from .graph import Region, Value
from .integers import MAX_DATA_DIM
from .tensors import dim_of, scalar
from .types import MapType, OptionalType, SequenceType, TensorType, Type, UnrankedType

# From the trip's number and the state: whether to go on, the next state, and tensors to collect.
Step = Callable[..., tuple[Dim, Sequence[Value], Sequence[Value]]]
# A sequence, and what is known of the shape of its items when they are stacked.
_History = tuple[Value, list[Dim | None] | None]
# Types settle in two or three, unless a rank grows with every trip.
_MAX_TRACES = 12


def _widen(assumed: Type, found: Type, symbols: list[Symbol], what: str) -> Type:
    """A type that covers both. An extent that differs becomes a new one of `symbols`, unless it is one already."""

    def cover(old: Dim, new: Dim) -> Dim:
        if old == new or old.atom in symbols:
            return old
        symbols.append(fresh_symbol("varying").symbol)
        return symbols[-1].dim

    if assumed == found:
        return assumed
    if assumed.dtype is found.dtype and not isinstance(assumed, MapType) and not isinstance(found, MapType):
        if isinstance(assumed, TensorType) and isinstance(found, TensorType) and len(assumed.shape) == len(found.shape):
            return TensorType(assumed.dtype, tuple(map(cover, assumed.shape, found.shape)))
        old, new = content_type(assumed), content_type(found)
        if type(old) is type(new):
            is_optional = isinstance(assumed, OptionalType) or isinstance(found, OptionalType)
            return OptionalType(old.join(new)) if is_optional else old.join(new)
    raise refusal(f"{what} must keep one type, not {assumed} and {found}")


def _fitted(values: Sequence[Value], types: Sequence[Type]) -> list[Value]:
    return [x if isinstance(type, TensorType) else boxed(x) for x, type in zip(values, types, strict=True)]


def _in_use(symbols: Sequence[Symbol], types: Sequence[Type]) -> list[Symbol]:
    atoms = {extent.atom for type in types if isinstance(type, TensorType) for extent in type.shape}
    return [symbol for symbol in symbols if symbol in atoms]


def branch(condition: Dim, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]) -> list[Value]:
    if condition.value is not None:
        return then() if condition.value else otherwise()
    sides = {}
    for side in (then, otherwise):
        with new_region() as region:
            sides[region] = side()
    first, second = sides.values()
    if len(first) != len(second):
        raise refusal(f"its branches must give equally many results, not {len(first)} and {len(second)}")
    symbols: list[Symbol] = []
    types = [_widen(a.type, b.type, symbols, "a result") for a, b in zip(first, second, strict=True)]
    for region, results in sides.items():
        with inside(region):
            append(Yield(), *_fitted(results, types))
    return append(If(tuple(symbols), condition, tuple(types)), regions=list(sides)).outputs


def switch(number: Dim, cases: Sequence[int], build: Callable[[int], list[Value]], what: str) -> list[Value]:
    """A branch for each of the cases. A run in which `number` is none of them fails, saying `what` it must be."""
    allowed = f"of {cases[0]}" if len(cases) == 1 else f"in {list(cases)}"
    check(any_of(*(equal(number, case) for case in cases)), f"{what} {allowed}, not {{}}", number)

    def among(first: int, *others: int) -> list[Value]:
        return branch(equal(number, first), lambda: build(first), lambda: among(*others)) if others else build(first)

    return among(*cases)


def joined(sequence: Value, join: Callable[[Value], Value]) -> Value:
    """Calls `join` on a sequence whose items have one rank, which may be known only in the run."""
    shapes = sequence.sequence.shapes
    if shapes is None or len(shapes) <= 1:
        return join(sequence)
    by_rank = {len(shape): shape for shape in shapes}

    def with_rank(rank: int) -> list[Value]:
        return [join(append(Box(SequenceType(sequence.dtype, (by_rank[rank],))), sequence).output)]

    (rank,) = branch(
        equal(sequences.length(sequence), 0),
        lambda: [scalar(max(by_rank), DType.i64)],
        lambda: [scalar(rank_of(sequences.item(sequence, dim(0))), DType.i64)],
    )
    return switch(dim_of(rank), list(by_rank), with_rank, "the items of its sequence must have a rank")[0]


def repeat(trips: Dim, enter: Dim, initial: Sequence[Value], step: Step) -> tuple[list[Value], list[Value]]:
    """The final state, and each tensor that the step collects, stacked along a new first axis."""
    final, histories = _Loop(trips, enter, initial, step).build()
    stack = partial(sequences.join, axis=0, stack=True)
    return final, [joined(history, partial(stack, known=shape)) for history, shape in histories]


def collect(count: Dim, items: Callable[[Dim], Sequence[Value]]) -> list[Value]:
    """A sequence for each of the tensors that `items` gives at a position. Their shapes may depend on it."""
    _, histories = _Loop(count, dim(1), [], lambda position: (dim(1), [], items(position))).build()
    return [history for history, _ in histories]


class _Loop:
    """Traces the step again and again, with wider types, until they hold for every trip.

    A value that the step hands on untouched is captured instead, so that the weights which TensorFlow's
    exporter passes through its loops stay constants.
    """

    def __init__(self, trips: Dim, enter: Dim, initial: Sequence[Value], step: Step) -> None:
        self._trips, self._enter, self._initial, self._step = trips, enter, list(initial), step
        self._trip = fresh_symbol("trip", high=MAX_DATA_DIM)
        self._types = {number: value.type for number, value in enumerate(initial)}
        self._changing: set[int] = set()
        self._symbols: list[Symbol] = []

    def build(self) -> tuple[list[Value], list[_History]]:
        for _ in range(_MAX_TRACES):
            with new_region([Value(type) for type in self._types.values()]) as body:
                state = self._with(body.arguments)
                again, following, collected = self._step(self._trip, *state)
            self._changing |= {number for number, value in enumerate(state) if following[number] is not value}
            wider = {
                number: _widen(state[number].type, following[number].type, self._symbols, "a carried value")
                for number in sorted(self._changing)
            }
            if wider == self._types:
                return self._close(body, again, [following[number] for number in wider], collected)
            body.discard()
            self._types = wider
        raise refusal("the rank of a carried value grows with every trip")

    def _with(self, carried: Sequence[Value]) -> list[Value]:
        changed = dict(zip(self._types, carried, strict=False))
        return [changed.get(number, value) for number, value in enumerate(self._initial)]

    def _close(
        self, body: Region, again: Dim, following: list[Value], collected: Sequence[Value]
    ) -> tuple[list[Value], list[_History]]:
        types = list(self._types.values())
        operands = _fitted([self._initial[number] for number in self._types], types)
        if strays := [item for item in collected if not isinstance(item.type, TensorType | UnrankedType)]:
            raise refusal(f"it can collect only tensors, not {strays[0].type}")
        operands += [sequences.empty(item.dtype) for item in collected]
        histories = [Value(sequences.holding(item)) for item in collected]
        body.arguments += histories
        with inside(body):
            longer = [sequences.insert(old, self._trip, item) for old, item in zip(histories, collected, strict=True)]
            append(Yield(again), *_fitted(following, types), *longer)
        symbols = (self._trip.symbol, *_in_use(self._symbols, types))
        loop = Loop(symbols, self._trips, self._enter, (*types, *(history.type for history in histories)))
        results = append(loop, *operands, regions=[body]).outputs

        inner = {*symbols, *(symbol for node in body.walk() for symbol in node.primitive.binds)}
        count = maximum(self._trips, 0) if again == 1 and self._enter == 1 else None

        def stacked_shape(item: Value) -> list[Dim | None] | None:
            if not isinstance(item.type, TensorType):
                return None
            return [count, *(extent if inner.isdisjoint(extent.leaves) else None for extent in item.shape)]

        return self._with(results), list(zip(results[len(types) :], map(stacked_shape, collected), strict=True))
