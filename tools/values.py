"""The forms that an output takes: an array, a sequence, maps or None."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def portable(array: np.ndarray) -> np.ndarray:
    """An .npy holds neither objects nor the types of ml_dtypes, so those become types that hold them exactly."""
    if array.dtype == object:
        return array.astype(str)
    is_foreign = array.dtype.type.__module__ != "numpy"
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32) if is_foreign else array


def outline(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return f"{'string' if value.dtype.kind in 'OU' else value.dtype}{list(value.shape)}"


def as_maps(value: Any) -> list[dict[Any, Any]]:
    """A map or a sequence of maps as a list of them, which is empty for anything else."""
    rows = value if isinstance(value, list) else [value]
    return rows if rows and isinstance(rows[0], dict) else []


def flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """A sequence's items are NAME.0, NAME.1 and so on. Maps are NAME.keys, and NAME.values with a row for each."""
    for name, value in outputs.items():
        if rows := as_maps(value):
            yield f"{name}.keys", np.array([*rows[0]])
            yield f"{name}.values", np.array([[*row.values()] for row in rows])
        elif isinstance(value, list):
            yield from flattened({f"{name}.{position}": item for position, item in enumerate(value)})
        elif value is not None:
            yield name, value
