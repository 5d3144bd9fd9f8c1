"""A model over the rows of Dask arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np

from ...runtime.abi import Kind
from ...runtime.errors import InputError
from ...runtime.model import Model
from ...runtime.signature import Port
from .parcel import Parcel, check_feeds


def run_on_arrays(model: Model, data: Mapping[str, Any]) -> dict[str, da.Array]:
    arrays = {name: x for name, x in data.items() if isinstance(x, da.Array)}
    whole = {name: x for name, x in data.items() if name not in arrays}
    if not arrays or not all(x.ndim for x in arrays.values()):
        raise InputError("at least one input must be a Dask array, and each of those needs an axis of rows")
    # A block of one row would broadcast, and Dask would let it.
    if len(counts := {x.shape[0] for x in arrays.values() if not np.isnan(x.shape[0])}) > 1:
        raise InputError(f"the arrays differ in their numbers of rows: {sorted(counts)}")
    check_feeds(model, whole | {name: np.empty(0, x.dtype) for name, x in arrays.items()})

    operands: list[Any] = [Parcel(model).as_dependency(), None]
    for name, x in arrays.items():
        operands += x, ("row", *(f"{name}:{axis}" for axis in range(1, x.ndim)))
    task = functools.partial(_run_block, list(arrays), whole)
    blocks = da.blockwise(task, ("row",), *operands, concatenate=True, token="tensorkiln", meta=np.empty(0, object))
    return {port.name: _output(blocks, port) for port in model._signature.outputs}


def _run_block(names: list[str], whole: dict[str, Any], parcel: Parcel, *blocks: np.ndarray) -> dict[str, np.ndarray]:
    if len(counts := {len(block) for block in blocks}) > 1:
        raise InputError(f"the arrays have blocks of {sorted(counts)} rows; call compute_chunk_sizes() on each")
    return parcel.run(whole | dict(zip(names, blocks, strict=True)), len(blocks[0]))


def _output(blocks: da.Array, port: Port) -> Any:
    dims, dtype = (port.dims[1:], port.dtype) if port.kind is Kind.TENSOR and port.dims else ((), np.dtype(object))
    return blocks.map_blocks(
        operator.itemgetter(port.name),
        new_axis=range(1, 1 + len(dims)),
        chunks=(blocks.chunks[0], *((x if isinstance(x, int) else np.nan,) for x in dims)),
        meta=np.empty((0,) * (1 + len(dims)), dtype),
    )
