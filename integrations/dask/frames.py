"""A model over the rows of a Dask dataframe."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ...runtime.abi import Kind
from ...runtime.errors import Error, InputError
from ...runtime.model import Model
from ...runtime.signature import Port, Signature
from .parcel import Parcel, check_feeds


def run_on_frame(model: Model, frame: Any) -> Any:
    signature = model._signature
    names = [port.name for port in signature.inputs]
    if missing := [port.name for port in signature.inputs if not _has_column(frame, port)]:
        _check_matrix(signature.inputs, missing, list(frame.columns))
    else:
        frame = frame[names]
    check_feeds(model, _feeds(frame._meta, signature.inputs))
    empty = {port.name: _no_rows(port) for port in signature.outputs}
    meta = _table(empty, signature.outputs, frame._meta.index)
    return frame.map_partitions(_run_partition, Parcel(model).as_dependency(), signature, meta=meta)


def _has_column(frame: Any, port: Port) -> bool:
    """One feature may have the name of the whole matrix, as x has among x, y and z."""
    return port.name in frame.columns and _width(port) in (1, None)


def _check_matrix(inputs: tuple[Port, ...], missing: list[str], columns: list[Any]) -> None:
    """A lone input of rank 2 takes all the columns, in their order."""
    if len(inputs) != 1 or len(dims := inputs[0].dims or ()) != 2:
        raise InputError(f"the dataframe has no columns for the inputs {missing}; its columns are {columns}")
    if isinstance(dims[1], int) and dims[1] != len(columns):
        raise InputError(f"input {missing[0]!r} takes {dims[1]} columns, not {len(columns)}; select them, in order")


def _feeds(part: pd.DataFrame, inputs: tuple[Port, ...]) -> dict[str, np.ndarray]:
    if not _has_column(part, inputs[0]):
        # By column, since pandas makes objects of a whole table that has one nullable column.
        return {inputs[0].name: np.stack([column.to_numpy() for _, column in part.items()], axis=1)}
    return {x.name: part[x.name].to_numpy().reshape(-1, *[1] * (len(x.dims or ()) - 1)) for x in inputs}


def _run_partition(part: pd.DataFrame, parcel: Parcel, signature: Signature) -> pd.DataFrame:
    return _table(parcel.run(_feeds(part, signature.inputs), len(part)), signature.outputs, part.index)


def _width(port: Port) -> int | None:
    """The number of values in a row, if they fit in columns. Otherwise a cell holds the whole row."""
    match port.dims if port.kind is Kind.TENSOR else None:
        case (_,):
            return 1
        case (_, int(width)):
            return width
    return None


def _no_rows(port: Port) -> np.ndarray:
    return np.empty(0, object) if (width := _width(port)) is None else np.empty((0, width), port.dtype)


def _table(outputs: dict[str, np.ndarray], ports: tuple[Port, ...], index: pd.Index) -> pd.DataFrame:
    columns = []
    for port in ports:
        rows, width = outputs[port.name], _width(port)
        if width is None:
            columns.append((port.name, np.fromiter(rows, object, len(rows))))
        else:
            names = [port.name] if width == 1 else [f"{port.name}_{n}" for n in range(width)]
            columns += zip(names, rows.reshape(len(rows), width).T, strict=True)
    if len(dict(columns)) < len(columns):
        raise Error("two outputs would give a column the same name; leave one out with compile(..., outputs=)")
    return pd.DataFrame({name: pd.Series(values, dtype=values.dtype) for name, values in columns}).set_axis(index)
