"""Checks the arrays that a caller offers for outputs. native/binding_buffers.c fits the outputs into them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .abi import Kind
from .errors import InputError
from .signature import Port, list_ports


def conform_buffers(out: object, ports: tuple[Port, ...]) -> dict[str, np.ndarray] | None:
    """Plain arrays over the caller's own memory."""
    if out is None:
        return None
    if not isinstance(out, Mapping):
        raise InputError(f"out must be a dict from output names to arrays, not {type(out).__name__}")
    by_name = {port.name: port for port in ports}
    if unknown := [repr(name) for name in out if name not in by_name]:
        raise InputError(f"unknown output {', '.join(unknown)} in out; the model gives {list_ports(ports)}")
    return {name: _buffer(array, by_name[name]) for name, array in out.items()}


def _buffer(array: object, port: Port) -> np.ndarray:
    if port.kind is not Kind.TENSOR:
        raise InputError(f"output {port.name!r} is {port.describe()}, which no array can hold; leave it out of out")
    if not isinstance(array, np.ndarray):
        found, remedy = f"a {type(array).__name__}", "pass a NumPy array, such as a tensor's .numpy()"
    elif array.dtype != port.dtype:
        found, remedy = str(array.dtype), f"make it with dtype={port.dtype.name!r}"
    elif not array.flags.writeable:
        found, remedy = "read-only", "pass one that can be written"
    else:
        return np.asarray(array)
    raise InputError(f"the array for output {port.name!r} is {found}, but the model gives {port.describe()}; {remedy}")
