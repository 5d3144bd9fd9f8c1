"""Inputs for a user who gives none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..runtime.abi import Kind
from ..runtime.errors import Error
from ..runtime.signature import Port

# What an open dim is when nothing says: the first axis is most often a batch, and the others lengths.
_FIRST_EXTENT, _OTHER_EXTENT = 1, 64


def usual_shapes(ports: Sequence[Port], dims: Mapping[str, int]) -> dict[str, list[int]]:
    sizes = dict(dims)

    def extent(axis: int, declared: int | str) -> int:
        usual = _OTHER_EXTENT if axis else _FIRST_EXTENT
        return (
            declared if isinstance(declared, int) else usual if declared == "?" else sizes.setdefault(declared, usual)
        )

    return {port.name: [extent(axis, declared) for axis, declared in enumerate(port.dims or ())] for port in ports}


def seeded_feeds(ports: Sequence[Port], dims: Mapping[str, int]) -> dict[str, Any]:
    rng, shapes = np.random.default_rng(0), usual_shapes(ports, dims)
    return {port.name: _made_up(port, shapes[port.name], rng) for port in ports}


def _made_up(port: Port, shape: list[int], rng: np.random.Generator) -> Any:
    if port.kind is Kind.MAP:
        return {}
    try:
        # Integers are often indices, and 0 and 1 are valid in almost any table.
        is_real = "float" in port.dtype.name
        numbers = np.asarray(rng.standard_normal(shape) if is_real else rng.integers(0, 2, shape))
    except (MemoryError, ValueError):
        raise Error(f"input {port.name!r} is too large to make up at the shape {shape}; pin smaller dims") from None
    array = (numbers.astype(str) if port.dtype == object else numbers).astype(port.dtype)
    return [array] if port.kind is Kind.SEQUENCE else array
