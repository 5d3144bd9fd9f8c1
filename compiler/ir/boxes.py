"""Building operations on optionals, maps, and tensors whose rank depends on the run."""

from __future__ import annotations

from collections.abc import Sequence

from . import dims as d
from .builder import append, check, fresh_symbol, message
from .control import Box, Item, Length, Presence, Squeezed, Zip
from .dims import Dim, Shape, Symbol, dim
from .graph import Value
from .primitives import Reshape
from .tensors import emit, refine
from .types import ItemShape, MapType, OptionalType, Patterned, SequenceType, TensorType, Type, UnrankedType


def with_symbols(pattern: Sequence[Dim | int | None]) -> tuple[tuple[Symbol, ...], Shape]:
    shape = tuple(fresh_symbol("item") if extent is None else dim(extent) for extent in pattern)
    return tuple(new.symbol for new, old in zip(shape, pattern, strict=True) if old is None), shape


def take(box: Value, position: Dim | None, known: Patterned) -> Value:
    """A tensor out of a box, with a static rank if it can have only one."""
    if known.shapes is not None and len(known.shapes) <= 1:
        return ranked(box, known.shapes[0] if known.shapes else (None,), position)
    type = UnrankedType(known.dtype, known.shapes)
    return append(Box(type) if position is None else Item((), position, type, message("")), box).output


def ranked(box: Value, pattern: ItemShape, position: Dim | None = None) -> Value:
    if box.made_by(Squeezed):
        return _squeezed_to(box.operands[0], pattern)
    symbols, shape = with_symbols(pattern)
    what = "its input" if position is None else "the items of its sequence"
    misfit = message(f"{what} must have a rank of {len(shape)}")
    return append(Item(symbols, position, TensorType(box.dtype, shape), misfit), box).output


def squeezed(x: Value) -> Value:
    """Without the axes that turn out to have an extent of 1."""
    may_be_one = [d.equal(extent, 1) != 0 for extent in x.shape]
    patterns = []
    for dropped in range(sum(may_be_one), -1, -1):
        # What lands on an axis is one of the next few extents.
        windows = (x.shape[axis : axis + dropped + 1] for axis in range(x.rank - dropped))
        places = [_landing_on(axis, window, may_be_one, dropped) for axis, window in enumerate(windows)]
        patterns.append(tuple(next(iter(values)) if len(values) == 1 else None for values in places))
    return append(Squeezed(UnrankedType(x.dtype, tuple(patterns))), x).output


def _landing_on(axis: int, window: Shape, may_be_one: list[bool], dropped: int) -> set[int | None]:
    """The extents that can end up on this axis: those with enough axes to drop both before and after them."""
    return {
        extent.value
        for shift, extent in enumerate(window)
        if shift <= sum(may_be_one[: axis + shift]) and dropped - shift <= sum(may_be_one[axis + shift + 1 :])
    }


def _kept(x: Value) -> list[Dim]:
    return [1 - d.equal(extent, 1) for extent in x.shape]


def _squeezed_to(x: Value, pattern: ItemShape) -> Value:
    """A view, so that the extents keep their relations to those of other tensors."""
    kept = _kept(x)
    check(
        d.equal(d.total(kept), len(pattern)), f"its input must have a rank of {len(pattern)}, not {{}}", d.total(kept)
    )
    if len(pattern) == x.rank:
        return x

    def extent_on(axis: int) -> Dim:
        sources = range(axis, axis + x.rank - len(pattern) + 1)
        return d.maximum(*(kept[n] * d.equal(d.total(kept[:n]), axis) * x.shape[n] for n in sources))

    shape = tuple(extent_on(axis) if known is None else dim(known) for axis, known in enumerate(pattern))
    return emit(Reshape(shape), x)


def rank_of(unranked: Value) -> Dim:
    if unranked.made_by(Squeezed):
        return d.total(_kept(unranked.operands[0]))
    rank = fresh_symbol("rank")
    append(Length((rank.symbol,)), unranked)
    return rank


def content_type(type: Type) -> SequenceType | UnrankedType:
    """Of a tensor or a sequence, whether or not it is optional."""
    assert not isinstance(type, MapType)
    if isinstance(type, TensorType):
        return UnrankedType.holding(type)
    return type.content if isinstance(type, OptionalType) else type


def boxed(x: Value) -> Value:
    return append(Box(UnrankedType.holding(x.type)), x).output if isinstance(x.type, TensorType) else x


def present(x: Value) -> Value:
    return append(Box(OptionalType(content_type(x.type))), x).output


def absent(content: SequenceType | UnrankedType) -> Value:
    return append(Box(OptionalType(content))).output


def is_present(x: Value) -> Dim:
    if not isinstance(x.type, OptionalType):
        return dim(1)
    if x.made_by(Box):
        return is_present(x.operands[0]) if x.operands else dim(0)
    flag = fresh_symbol("present", high=1)
    append(Presence((flag.symbol,)), x)
    return flag


def content_of(x: Value) -> Value:
    """What an optional holds. Anything else stands for itself."""
    if not isinstance(x.type, OptionalType):
        return x
    if x.made_by(Box) and x.operands:
        return content_of(x.operands[0])
    check(is_present(x), "its optional input holds no value")
    content = x.type.content
    return append(Box(content), x).output if isinstance(content, SequenceType) else take(x, None, content)


def entries(map: Value) -> tuple[Value, Value]:
    """The keys and the values, as vectors."""
    assert isinstance(map.type, MapType) and not map.type.per_row

    def vector(position: int, type: MapType) -> Value:
        symbols, shape = with_symbols([None])
        item = TensorType((type.key, type.dtype)[position], shape)
        return append(Item(symbols, dim(position), item, message("its map is not a pair of vectors")), map).output

    keys = vector(0, map.type)
    return keys, refine(vector(1, map.type), keys.shape)


def zipped(keys: Value, rows: Value) -> Value:
    return append(Zip(), keys, rows).output
