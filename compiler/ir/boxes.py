"""Building operations on optionals, maps, and tensors whose rank depends on the run."""

from __future__ import annotations

from collections.abc import Sequence

from .builder import append, check, fresh_symbol, message
from .control import Box, Item, Length, Presence, Zip
from .dims import Dim, Shape, Symbol, dim
from .graph import Value
from .tensors import refine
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
    symbols, shape = with_symbols(pattern)
    what = "its input" if position is None else "the items of its sequence"
    misfit = message(f"{what} must have a rank of {len(shape)}")
    return append(Item(symbols, position, TensorType(box.dtype, shape), misfit), box).output


def rank_of(unranked: Value) -> Dim:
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
