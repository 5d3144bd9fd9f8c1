"""A model on its way to Dask's workers."""

from __future__ import annotations

import pickle
import threading
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.delayed import delayed

from ...runtime.abi import Kind
from ...runtime.errors import InputError
from ...runtime.feeds import conform
from ...runtime.model import Model


class Parcel:
    """One entry of the graph, on which every task depends: a worker receives it once, and the scheduler can send it
    again when a worker dies, which it cannot do with scattered data.

    It travels sealed and is opened by the first task, since opening may compile, which would stall a scheduler or
    the heartbeat of a worker.
    """

    def __init__(self, content: Model | bytes, token: str | None = None) -> None:
        self._content, self._token = content, token or uuid.uuid4().hex
        self._model: Model | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        content = self._content
        return Parcel, (content if isinstance(content, bytes) else pickle.dumps(content), self._token)

    def __dask_tokenize__(self) -> str:
        return self._token

    def as_dependency(self) -> Any:
        return delayed(self, name=f"tensorkiln-model-{self._token}", traverse=False)

    def run(self, feeds: Mapping[str, Any], rows: int) -> dict[str, np.ndarray]:
        """Each output as an array of as many rows. The maps of a classifier make an array of dicts."""
        model = self._opened()
        outputs = model.run(feeds)
        for port in model._signature.outputs:
            if len(output := outputs[port.name]) != rows:
                remedy = "choose outputs that have a row for each with compile(..., outputs=)"
                raise InputError(f"output {port.name!r} has {len(output)} rows for {rows} of input; {remedy}")
            if port.kind is Kind.SEQUENCE:
                outputs[port.name] = np.fromiter(output, object, rows)
        return outputs

    def _opened(self) -> Model:
        with self._lock:
            if self._model is None:
                if isinstance(self._content, bytes):
                    self._content = pickle.loads(self._content)
                assert isinstance(self._content, Model)
                self._model = _for_one_task(self._content)
            return self._model


def check_feeds(model: Model, feeds: Mapping[str, Any]) -> None:
    """Refuses wrong names and types before a worker does. It runs nothing, as the model may be for their CPU alone."""
    conform(feeds, model._signature.inputs, model._facts["constants"], model._facts["unused"])


def _for_one_task(model: Model) -> Model:
    """Dask runs a task on each CPU already, so a model that has no `threads` of its own gets one."""
    if model._threads:
        return model
    single = Model(model._file, 1)
    single.memory_limit = model.memory_limit
    return single
