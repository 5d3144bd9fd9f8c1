"""When arithmetic on integers from data may not be left to dims, which clamp 64-bit data and never wrap around."""

from __future__ import annotations

from enum import IntEnum

from .dtypes import INTEGERS
from .integers import MAX_DATA_DIM
from .scalars import Expr, walk

_WRAPPING = ("add", "sub", "mul", "neg", "abs")


def may_mislead(x: Expr, loaded: set[Expr]) -> bool:
    """Whether the host could get another value for `x` than a kernel would, from the `loaded` integers."""
    clamped = {element for element in loaded if element.dtype.bytes == 8}
    return _may_wrap(x, loaded) or _clamping_of(x, clamped) is _Clamping.MISLEADS


def _may_wrap(x: Expr, loaded: set[Expr]) -> bool:
    symbols = {symbol for element in loaded for symbol in element.leaves}
    integers = (term for term in walk(x) if isinstance(term, Expr) and term.dtype in INTEGERS)
    return any(term.op in _WRAPPING and not symbols.isdisjoint(term.leaves) for term in integers)


class _Clamping(IntEnum):
    """What it does to a result that 64-bit data were clamped on their way to the host."""

    NOTHING = 0
    SHRINKS = 1  # Only a result that is huge anyway, and it stays so.
    MISLEADS = 2


def _clamping_of(x: Expr, clamped: set[Expr]) -> _Clamping:
    if x in clamped or not x.args:
        is_huge = x.op == "const" and x.dtype in INTEGERS and abs(int(x.attr)) > MAX_DATA_DIM // 2
        return _Clamping.SHRINKS if x in clamped or is_huge else _Clamping.NOTHING
    if not any(element.leaves <= x.leaves for element in clamped):
        return _Clamping.NOTHING
    effects = [_clamping_of(arg, clamped) for arg in x.args]
    if _Clamping.SHRINKS not in effects or _Clamping.MISLEADS in effects or x.op in ("min", "max", "select"):
        return max(effects)
    # Two huge numbers may differ where clamping made them equal.
    is_decided = x.op in ("eq", "lt", "le") and effects.count(_Clamping.SHRINKS) == 1
    return _Clamping.NOTHING if is_decided else _Clamping.MISLEADS
