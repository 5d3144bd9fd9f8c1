"""Brings what a caller passes into the form that native code reads, or says why it cannot."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from .abi import Kind
from .dlpack import borrow, is_on_gpu
from .errors import InputError
from .signature import Port, numpy_dtype


def conform(feeds: object, ports: tuple[Port, ...], constants: Collection[str] = ()) -> dict[str, Any]:
    """Dense arrays of the right dtypes. Shapes are checked by the model's own code.

    `constants` are the inputs that were compiled with the values of their initializers.
    """
    expected = _list(ports) or "no inputs"
    if not isinstance(feeds, Mapping):
        raise InputError(f"expected a dict from input names to arrays, not {type(feeds).__name__}; pass {expected}")
    names = {port.name for port in ports}
    if baked := [name for name in constants if name in feeds]:
        raise InputError(f"input {baked[0]!r} was compiled as its initializer; to feed it, name it in shapes=")
    if unknown := [repr(name) for name in feeds if name not in names]:
        raise InputError(f"unknown input {', '.join(unknown)}; the model takes {expected}")
    if missing := _list(port for port in ports if port.name not in feeds and not port.is_optional):
        raise InputError(f"missing input {missing}")
    return {port.name: _conform(feeds.get(port.name), port) for port in ports}


def _list(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.name!r} ({port.describe()})" for port in ports)


def _conform(value: object, port: Port) -> object:
    if value is None:
        if port.is_optional:
            return None
        raise _mismatch(port, "None", "pass a value")
    if port.kind is Kind.TENSOR:
        return _tensor(value, port, port.dtype)
    if port.kind is Kind.MAP:
        # ONNX Runtime takes a list of one dict too.
        entries = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(entries, Mapping):
            raise _mismatch(port, f"a {type(value).__name__}", "pass a dict")
        return _tensor([*entries], port, numpy_dtype(port.key_code)), _tensor([*entries.values()], port, port.dtype)
    if not isinstance(value, list | tuple):
        raise _mismatch(port, f"a {type(value).__name__}", "pass a list of arrays")
    return tuple(_tensor(item, port, port.dtype) for item in value)


def _strings(value: object, port: Port) -> np.ndarray:
    try:
        array = np.array(value, object, order="C")
        for text in array.flat:
            if not isinstance(text, bytes):
                str.encode(text)
    except (TypeError, ValueError):
        raise _mismatch(port, "not all text", "pass str objects, or bytes in UTF-8") from None
    return array


def _tensor(value: object, port: Port, dtype: np.dtype[Any]) -> object:
    if dtype.kind == "O":
        return _strings(value, port)
    if is_on_gpu(value):
        try:
            return borrow(value, dtype)
        except ValueError as error:
            raise _mismatch(port, *error.args) from None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _mismatch(port, "not an array", str(error)) from None
    if hasattr(value, "dtype"):
        if not np.can_cast(array.dtype, dtype, "safe"):
            raise _mismatch(port, str(array.dtype), f"convert it with .astype({dtype.name!r})")
    elif array.size and not _holds_values(dtype, array):
        raise _mismatch(port, f"a {type(value).__name__} with values that are not {dtype}", "pass an array")
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])


def _holds_values(dtype: np.dtype[Any], numbers: np.ndarray) -> bool:
    """Any number may be rounded to a float, but an integer type must hold it exactly."""
    if "int" not in dtype.name:
        return numbers.dtype.kind in ("b" if dtype.kind == "b" else "biuf")
    return numbers.dtype.kind in "biu" and numbers.astype(dtype).tolist() == numbers.tolist()


def _mismatch(port: Port, found: str, remedy: str) -> InputError:
    return InputError(f"input {port.name!r} is {found}, but the model expects {port.describe()}; {remedy}")
