"""Chooses by the kind of collection, once the model is known to work row by row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dask.array as da

from ...runtime.abi import Kind
from ...runtime.errors import Error, InputError
from ...runtime.model import Model
from .arrays import run_on_arrays


def run(model: Model, data: Any) -> Any:
    """Lazily runs `model` on each block of rows, which must be the first axis of its inputs and outputs.

    An array, or a dict of them by input, gives a dict of arrays by output. In such a dict, what is no Dask array is
    fed whole to every block. A dataframe gives a dataframe with the same index.
    """
    if not isinstance(model, Model):
        raise Error(f"expected a model from tensorkiln.compile or tensorkiln.load, not {type(model).__name__}")
    _check_rows(model)
    inputs = [port.name for port in model._signature.inputs]
    if isinstance(data, da.Array):
        if len(inputs) != 1:
            raise InputError(f"the model takes {inputs}; pass a dict with an array for each")
        return run_on_arrays(model, {inputs[0]: data})
    if isinstance(data, Mapping):
        return run_on_arrays(model, data)
    if hasattr(data, "map_partitions") and hasattr(data, "columns"):
        from .frames import run_on_frame  # Arrays need no pandas.

        return run_on_frame(model, data)
    raise InputError(f"expected a Dask array, a dict of them or a Dask dataframe, not {type(data).__name__}")


def _check_rows(model: Model) -> None:
    for port in model._signature.outputs:
        has_rows = port.dims and isinstance(port.dims[0], str) if port.kind is Kind.TENSOR else port.key_code
        if not has_rows or port.kind is Kind.MAP or port.is_optional:
            raise Error(
                f"output {port.name!r} is {port.describe()}, which has no open first axis for the rows; "
                "open that axis of the inputs with compile(..., shapes=), or leave the output out with outputs="
            )
