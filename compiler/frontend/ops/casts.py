"""Conversions between types."""

from __future__ import annotations

from ...ir.graph import Value
from ...ir.tensors import cast
from ..reading import element_type
from ..registry import operator


@operator("Cast", since=6)
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    del saturate, round_mode  # They concern only float8.
    return cast(x, element_type(to, "the result of a Cast"))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast_to(x, to=like.dtype, saturate=saturate, round_mode=round_mode)


@operator("Identity")
def identity(x: Value) -> Value:
    return x
