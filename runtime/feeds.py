"""Brings what a caller passes into the form that native code reads, or says why it cannot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .abi import Kind
from .errors import InputError
from .signature import Port

# The kinds of Python number that convert, by the kind of the dtype that is wanted.
_CONVERTIBLE = {"b": "b", "i": "biu", "u": "biu"}


def conform(feeds: object, ports: tuple[Port, ...]) -> dict[str, Any]:
    """Dense arrays of the right dtypes. Shapes are checked by the model's own code."""
    expected = _list(ports) or "no inputs"
    if not isinstance(feeds, Mapping):
        raise InputError(f"expected a dict from input names to arrays, not {type(feeds).__name__}; pass {expected}")
    names = {port.name for port in ports}
    if unknown := [repr(name) for name in feeds if name not in names]:
        raise InputError(f"unknown input {', '.join(unknown)}; the model takes {expected}")
    if missing := _list(port for port in ports if port.name not in feeds):
        raise InputError(f"missing input {missing}")
    return {port.name: _conform(feeds[port.name], port) for port in ports}


def _list(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.name!r} ({port.describe()})" for port in ports)


def _conform(value: object, port: Port) -> object:
    if port.kind is Kind.TENSOR:
        return _tensor(value, port)
    if not isinstance(value, list | tuple):
        raise _mismatch(port, f"a {type(value).__name__}", "pass a list of arrays")
    return tuple(_tensor(item, port) for item in value)


def _tensor(value: object, port: Port) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _mismatch(port, "not an array", str(error)) from None
    if hasattr(value, "dtype"):
        if not np.can_cast(array.dtype, port.dtype, "safe"):
            raise _mismatch(port, str(array.dtype), f"convert it with .astype({port.dtype.name!r})")
    elif array.size and not _holds_values(port.dtype, array):
        raise _mismatch(port, f"a {type(value).__name__} with values that are not {port.dtype}", "pass an array")
    return np.require(array, port.dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


def _holds_values(dtype: np.dtype[Any], numbers: np.ndarray) -> bool:
    if numbers.dtype.kind not in _CONVERTIBLE.get(dtype.kind, "biuf"):
        return False
    return (
        dtype.kind not in "iu" or np.iinfo(dtype).min <= int(numbers.min()) <= int(numbers.max()) <= np.iinfo(dtype).max
    )


def _mismatch(port: Port, found: str, remedy: str) -> InputError:
    return InputError(f"input {port.name!r} is {found}, but the model expects {port.describe()}; {remedy}")
