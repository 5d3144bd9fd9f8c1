"""Building branches and loops, and finding the types that flow out of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from . import sequences
from .builder import append, fresh_symbol, new_region, refusal
from .control import If, Loop, Yield
from .dims import Dim, Symbol
from .graph import Region, Value
from .scalars import MAX_DATA_DIM
from .types import SequenceType, TensorType, Type

# From the trip's number and the state: whether to go on, the next state, and tensors to collect.
Step = Callable[..., tuple[Dim, Sequence[Value], Sequence[Value]]]


def _widen(assumed: Type, found: Type, symbols: list[Symbol], what: str) -> Type:
    """A type that covers both. An extent that differs becomes a new one of `symbols`, unless it is one already."""
    if isinstance(assumed, SequenceType) and isinstance(found, SequenceType) and assumed.dtype is found.dtype:
        return assumed.join(found)
    if not (isinstance(assumed, TensorType) and isinstance(found, TensorType)) or (
        (assumed.dtype, len(assumed.shape)) != (found.dtype, len(found.shape))
    ):
        raise refusal(f"{what} must keep one type and rank, not {assumed} and {found}")

    def cover(old: Dim, new: Dim) -> Dim:
        if old == new or old.atom in symbols:
            return old
        symbols.append(fresh_symbol("varying").symbol)
        return symbols[-1].dim

    return TensorType(assumed.dtype, tuple(map(cover, assumed.shape, found.shape)))


def branch(condition: Dim, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]) -> list[Value]:
    if condition.value is not None:
        return then() if condition.value else otherwise()
    regions = []
    for side in (then, otherwise):
        with new_region() as region:
            append(Yield(), *side())
        regions.append(region)
    first, second = (region.results for region in regions)
    if len(first) != len(second):
        raise refusal(f"its branches must give equally many results, not {len(first)} and {len(second)}")
    symbols: list[Symbol] = []
    types = [_widen(a.type, b.type, symbols, "a result") for a, b in zip(first, second, strict=True)]
    return append(If(tuple(symbols), condition, tuple(types)), regions=regions).outputs


def repeat(trips: Dim, enter: Dim, initial: Sequence[Value], step: Step) -> tuple[list[Value], list[Value]]:
    """The final state, and a sequence for each tensor that the step collects.

    The step is traced again with wider types until they hold for every trip.
    """
    symbols = [fresh_symbol("trip", high=MAX_DATA_DIM).symbol]
    operands, types = list(initial), [value.type for value in initial]
    while True:
        region = _trace(step, symbols[0].dim, types, len(initial))
        if len(region.results) > len(operands):
            operands += [sequences.empty(item.dtype) for item in region.results[len(initial) :]]
            wider = [value.type for value in operands]
        else:
            wider = [_widen(a, b.type, symbols, "a carried value") for a, b in zip(types, region.results, strict=True)]
        if wider == types:
            break
        region.discard()
        types = wider
    results = append(Loop(tuple(symbols), trips, enter, tuple(types)), *operands, regions=[region]).outputs
    return results[: len(initial)], results[len(initial) :]


def _trace(step: Step, trip: Dim, types: list[Type], carried: int) -> Region:
    """Past the first `carried` types come the collecting sequences, once it is known what they are."""
    with new_region([Value(type) for type in types]) as region:
        again, state, collected = step(trip, *region.arguments[:carried])
        if histories := region.arguments[carried:]:
            collected = [sequences.insert(h, trip, item) for h, item in zip(histories, collected, strict=True)]
        append(Yield(again), *state, *collected)
    return region
