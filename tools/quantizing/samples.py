"""Checks the samples, takes batches apart, and keeps some back to judge by."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto

from ...compiler.frontend.interface import _input_port
from ...runtime.abi import Kind
from ...runtime.errors import InputError
from ...runtime.feeds import conform
from ...runtime.signature import Port

Feeds = Mapping[str, Any]
MOST_SAMPLES = 512
# One in so many is kept back.
_KEPT_SHARE = 4


@dataclass(frozen=True)
class Samples:
    calibration: list[Feeds]
    kept: list[Feeds]


def input_ports(graph: GraphProto) -> tuple[Port, ...]:
    weights = {tensor.name for tensor in graph.initializer}
    return tuple(_input_port(value, None) for value in graph.input if value.name not in weights)


def prepare(given: Feeds | Iterable[Feeds], ports: tuple[Port, ...], enough: int) -> Samples:
    """Where there are not `enough`, each is taken for a batch of samples."""
    if isinstance(given, str | bytes | np.ndarray) or not isinstance(given, Iterable):
        raise InputError(f"samples must be a list of dicts from input names to arrays, not {type(given).__name__}")
    listed = [given] if isinstance(given, Mapping) else list(itertools.islice(given, MOST_SAMPLES))
    samples = [_checked(number, sample, ports) for number, sample in enumerate(listed)]
    if len(samples) < enough or not all(_fits(sample, ports) for sample in samples):
        samples = [part for sample in samples for part in _unbatched(sample, ports)]
    for number, sample in enumerate(samples):
        if port := next((port for port in ports if not _fits(sample, [port])), None):
            raise InputError(
                f"sample {number} does not fit the model: input {port.name!r} has the shape "
                f"{list(sample[port.name].shape)}, but the model expects {port.describe()}"
            )
    samples = samples[:: max(-(-len(samples) // MOST_SAMPLES), 1)]
    kept = _kept_back(len(samples))
    return Samples([x for number, x in enumerate(samples) if number not in kept], [samples[n] for n in kept])


def _kept_back(count: int) -> list[int]:
    """Two runs of them. Neighbours are often near copies, as frames or crops are, which would flatter the result."""
    first = count // _KEPT_SHARE // 2
    second = count // _KEPT_SHARE - first
    return [*range(count // 2 - first, count // 2), *range(count - second, count)]


def _checked(number: int, sample: Feeds, ports: tuple[Port, ...]) -> Feeds:
    try:
        conformed = conform(sample, ports)
    except InputError as error:
        raise InputError(f"sample {number} does not fit the model: {error}") from None
    # Copies, since a loader may fill one buffer again and again.
    arrays = {name: value.copy() for name, value in conformed.items() if isinstance(value, np.ndarray)}
    for name, array in arrays.items():
        if array.dtype.kind in "fV" and np.isnan(array).any():
            index = list(map(int, np.argwhere(np.isnan(array))[0]))
            raise InputError(f"sample {number} has NaN in input {name!r} at {index}; remove it, or fill in the value")
    return {**sample, **arrays}


def _fits(sample: Feeds, ports: Sequence[Port]) -> bool:
    def has_its_shape(port: Port) -> bool:
        if port.kind is not Kind.TENSOR or port.dims is None or sample.get(port.name) is None:
            return True
        shape = sample[port.name].shape
        agreements = (isinstance(dim, str) or dim == size for dim, size in zip(port.dims, shape, strict=True))
        return len(shape) == len(port.dims) and all(agreements)

    return all(map(has_its_shape, ports))


def _unbatched(batch: Feeds, ports: Sequence[Port]) -> list[Feeds]:
    """The samples that are stacked along a new first axis, or joined along the model's own. Or else the batch."""
    if not all(isinstance(batch.get(port.name), np.ndarray) and batch[port.name].ndim for port in ports):
        return [batch]
    lengths = {len(batch[port.name]) for port in ports}
    if len(lengths) != 1 or not (length := lengths.pop()):
        return [batch]
    first_dims = [port.dims[0] for port in ports if port.dims]
    size = next((dim for dim in first_dims if isinstance(dim, int) and dim), 1)
    stacked = [{name: array[row, ...] for name, array in batch.items()} for row in range(length)]
    if all(port.dims is not None for port in ports) and _fits(stacked[0], ports):
        return [*stacked]
    joined = [{name: x[end - size : end] for name, x in batch.items()} for end in range(size, length + 1, size)]
    return [*joined] if joined and _fits(joined[0], ports) else [batch]
