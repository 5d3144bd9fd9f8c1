"""Brings what a caller passes into the form that native code reads, or says why it cannot."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .abi import Kind
from .arrays import dense
from .dlpack import borrow, is_on_gpu
from .errors import InputError, Unfit
from .signature import Port, list_ports, numpy_dtype


def conform(
    feeds: object, ports: tuple[Port, ...], constants: Collection[str] = (), unused: Collection[str] = ()
) -> dict[str, Any]:
    """Dense arrays of the right dtypes. Shapes are checked by the model's own code.

    `constants` are the inputs that were compiled with the values of their initializers. The `unused` are those that
    the chosen outputs do not need, and are ignored.
    """
    if not isinstance(feeds, Mapping):
        expected = list_ports(ports) or "no inputs"
        raise InputError(f"expected a dict from input names to arrays, not {type(feeds).__name__}; pass {expected}")
    names = {*(port.name for port in ports), *unused}
    if baked := [name for name in constants if name in feeds]:
        raise InputError(f"input {baked[0]!r} was compiled as its initializer; to feed it, name it in shapes=")
    if unknown := [repr(name) for name in feeds if name not in names]:
        raise InputError(f"unknown input {', '.join(unknown)}; the model takes {list_ports(ports) or 'no inputs'}")
    if missing := list_ports(port for port in ports if port.name not in feeds and not port.is_optional):
        raise InputError(f"missing input {missing}")
    return {port.name: _conform(feeds.get(port.name), port) for port in ports}


def _conform(value: object, port: Port) -> object:
    try:
        return _in_form(value, port)
    except Unfit as unfit:
        found, remedy = unfit.args
        raise InputError(f"input {port.name!r} is {found}, but the model expects {port.describe()}; {remedy}") from None


def _in_form(value: object, port: Port) -> object:
    if value is None:
        if port.is_optional:
            return None
        raise Unfit("None", "pass a value")
    if port.kind is Kind.TENSOR:
        if hasattr(type(value), "to_frame") and port.dims and port.dims[1:] == (1,):
            # A pandas column, for a model that takes each column as a matrix.
            return dense(value, port.dtype).reshape(-1, 1)
        return _tensor(value, port.dtype)
    if port.kind is Kind.MAP:
        # ONNX Runtime takes a list of one dict too.
        entries = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(entries, Mapping):
            raise Unfit(f"a {type(value).__name__}", "pass a dict")
        return dense([*entries], numpy_dtype(port.key_code)), dense([*entries.values()], port.dtype)
    if not isinstance(value, list | tuple):
        raise Unfit(f"a {type(value).__name__}", "pass a list of arrays")
    return tuple(_tensor(item, port.dtype) for item in value)


def _tensor(value: object, dtype: np.dtype[Any]) -> object:
    return borrow(value, dtype) if is_on_gpu(value) else dense(value, dtype)
