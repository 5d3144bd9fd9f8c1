"""Keeps extents simple. Each node builds on the extents before it, so a long chain can make one of any size."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import tensors as t
from ..ir.dims import Dim
from ..ir.graph import Value
from ..ir.types import TensorType


def with_simple_extents(results: Sequence[Value | None]) -> list[Value | None]:
    """An extent that has grown too intricate is computed in each run, and goes on as a symbol."""
    names: dict[Dim, Dim] = {}

    def named(extent: Dim) -> Dim:
        if extent.is_intricate and extent not in names:
            names[extent] = t.extent_from(t.from_scalars([extent], ()), "extent")
        return names.get(extent, extent)

    def simple(x: Value) -> Value:
        is_intricate = isinstance(x.type, TensorType) and any(extent.is_intricate for extent in x.shape)
        return t.refine(x, [*map(named, x.shape)]) if is_intricate else x

    return [None if x is None else simple(x) for x in results]
