"""A compiled model, as Python sees it."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from . import _native, format
from .abi import Status
from .errors import Error, FileError, InputError
from .feeds import conform
from .files import FilePath, map_file, replacing
from .signature import Signature, numpy_dtype

_MAX_THREADS = 256


class Model:
    """A compiled model, from `compile` or `load`. Any number of threads may run it at once."""

    def __init__(self, file: np.ndarray, threads: int | None) -> None:
        self._file = file
        self._threads = thread_count(threads)
        self._signature = Signature.decode(format.section(file, b"SIGN"))
        self._facts = json.loads(format.section(file, b"META"))

    @property
    def metadata(self) -> dict[str, str]:
        """The `metadata_props` of the ONNX model."""
        return dict(self._facts["properties"])

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name, in the graph's order: an array for a tensor, a list for a sequence, a dict for a
        map, and None for an optional that holds nothing. Feeds take the same forms."""
        try:
            outputs = self._runner.run(feeds)
            if outputs is None:
                outputs = self._runner.run(conform(feeds, self._signature.inputs, self._facts.get("constants", [])))
            if outputs is None:
                raise MemoryError
        except _native.Failure as failure:
            raise self._explain(*failure.args) from None
        return outputs

    def seed(self, seed: int) -> None:
        """Restart the stream of the random operators, so that the runs that follow can be repeated."""
        if not isinstance(seed, numbers.Integral):
            raise Error(f"a seed must be an integer, not {seed!r}")
        try:
            self._runner.seed(int(seed))
        except _native.Failure as failure:
            raise self._explain(*failure.args) from None

    def save(self, path: FilePath) -> None:
        """Write a .kiln. What was at `path` stays whole until the new file is."""
        with replacing(path) as file:
            file.writelines(format.sealed(self._file))

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self._signature.inputs, self._signature.outputs))
        return f"<tensorkiln.Model for {self._facts['target']}: {inputs} -> {outputs}>"

    @cached_property
    def _runner(self) -> _native.Runner:
        """Made on first use, since a model for another CPU can still be saved."""
        inputs, outputs = (
            tuple((port.name, port.dtype, numpy_dtype(port.key_code) if port.key_code else None) for port in ports)
            for ports in (self._signature.inputs, self._signature.outputs)
        )
        runner = _native.Runner(self._file, inputs, outputs, self._threads)
        runner.seed(int.from_bytes(os.urandom(8)))
        return runner

    def _explain(self, status: int, message: str) -> Error:
        if status == Status.WRONG_CPU:
            return Error(f"the model is for {self._facts['target']}, which this CPU cannot run; compile it for 'host'")
        return InputError(message) if status == Status.BAD_INPUT else Error(message)


def thread_count(threads: object) -> int:
    """The runtime's spelling of a `threads` argument, in which 0 is the default."""
    if threads is None:
        return 0
    if not isinstance(threads, numbers.Integral) or int(threads) < 1:
        raise Error(f"threads must be a positive integer, or None for one on each CPU, not {threads!r}")
    return min(int(threads), _MAX_THREADS)


def load(path: FilePath, *, threads: int | None = None) -> Model:
    """Open a .kiln. It is native code, so trust it as you would a shared library."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a .kiln file, not {type(path).__name__}")
    file = map_file(path)
    try:
        _native.verify(file)
    except _native.Failure as failure:
        raise FileError(f"cannot load {os.fspath(path)!r}: {failure.args[1]}") from None
    return Model(file, threads)
