"""A compiled model, as Python sees it."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from . import _native, format
from .abi import MAX_THREADS, Status
from .buffers import conform_buffers
from .errors import Error, FileError, InputError
from .feeds import conform
from .files import FilePath, replacing
from .signature import Signature, numpy_dtype, printable
from .stopping import Stop
from .stream import Stream

_MAX_BYTES = 1 << 62
_ERRORS = {Status.BAD_INPUT: InputError, Status.BUFFER_TOO_SMALL: InputError, Status.BAD_FILE: FileError}


class Model:
    """A compiled model, from `compile` or `load`. Any number of threads may run it at once."""

    def __init__(self, file: np.ndarray, threads: int | None) -> None:
        self._file, self._stamp = file, format.stamp(file)
        self._threads = thread_count(threads)
        self._signature = Signature.decode(format.section(file, b"SIGN"))
        self._facts = format.facts(file)
        self._memory_limit: int | None = None
        self._runner: _native.Runner | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """The `metadata_props` of the ONNX model."""
        return dict(self._facts["properties"])

    @property
    def state(self) -> dict[str, str]:
        """The inputs that a stream keeps, each with the output that feeds it."""
        return dict(self._facts.get("state", {}))

    @property
    def memory_limit(self) -> int | None:
        """The bytes that one run may take for its tensors, its outputs and its stream's state, or None for any."""
        return self._memory_limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        if limit is not None and (not isinstance(limit, numbers.Integral) or isinstance(limit, bool) or limit < 1):
            raise Error(f"memory_limit must be a positive number of bytes, or None for no limit, not {limit!r}")
        self._memory_limit = None if limit is None else int(limit)
        self._apply_limit()

    def run(self, feeds: Mapping[str, Any], *, out: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        """Every output by name, in the graph's order: an array for a tensor, a list for a sequence, a dict for a
        map, and None for an optional that holds nothing. Feeds take the same forms.

        `out` has the caller's own arrays for some outputs. Each has the output's dtype, and either its shape, or one
        axis with room for it; the result is then a view of its start.
        """
        try:  # The usual call is spared a second Python frame, which is a tenth of a small model's time.
            outputs = self._runner.run(feeds, out, None) if self._runner else None
        except (_native.Failure, MemoryError) as failure:
            raise self._explain(failure) from None
        return self._run(feeds, out, None) if outputs is None else outputs

    def stream(self) -> Stream:
        """A new stream, whose caches are empty and whose other state is zeros. Any number may share the model."""
        if not self.state:
            raise Error("the model has no state; compile it with state='auto', or with state={input: output}")
        return Stream(self, (self._runner or self._open()).stream())

    def seed(self, seed: int) -> None:
        """Restart the stream of the random operators, so that the runs that follow can be repeated."""
        if not isinstance(seed, numbers.Integral):
            raise Error(f"a seed must be an integer, not {seed!r}")
        (self._runner or self._open()).seed(int(seed))

    def save(self, path: FilePath) -> None:
        """Write a .kiln. What was at `path` stays whole until the new file is."""
        _require_path(path)
        with replacing(path) as file:
            file.writelines(self._sealed())

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[Any, ...], Any]:
        """The copy has the same options and a random stream of its own."""
        return _unpickle, (b"".join(self._sealed()), self._threads or None), {"memory_limit": self._memory_limit}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.memory_limit = state["memory_limit"]

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self._signature.inputs, self._signature.outputs))
        return f"<tensorkiln.Model for {printable(self._facts['target'])}: {inputs} -> {outputs}>"

    @property
    def _runs_here(self) -> bool:
        return any(_native.cpu_runs(cpu) for cpu, _ in format.sections(self._file, b"CODE"))

    def _run(
        self, feeds: object, out: object, stop: Stop | None, stream: _native.Stream | None = None
    ) -> dict[str, Any]:
        runner = self._runner or self._open()
        try:
            outputs = runner.run(feeds, out, stop, stream)
            if outputs is None:
                self._refuse_state_in(feeds)
                feeds = conform(feeds, self._signature.inputs, self._facts["constants"], self._facts["unused"])
                outputs = runner.run(feeds, conform_buffers(out, self._signature.outputs), stop, stream)
            if outputs is None:
                raise MemoryError
        except (_native.Failure, MemoryError) as failure:
            raise self._explain(failure) from None
        return outputs

    def _refuse_state_in(self, feeds: object) -> None:
        if isinstance(feeds, Mapping) and (kept := [name for name in self._facts.get("state", ()) if name in feeds]):
            raise InputError(f"input {kept[0]!r} is state, which a stream keeps; leave it out, and run model.stream()")

    def _open(self) -> _native.Runner:
        """On first use, since a model for another CPU can still be saved."""
        self._require_intact()
        pasts = self._facts.get("shared_caches", {})
        inputs, outputs = (
            tuple((x.name, x.dtype, numpy_dtype(x.key_code) if x.key_code else None, pasts.get(x.name)) for x in ports)
            for ports in (self._signature.inputs, self._signature.outputs)
        )
        try:
            runner = _native.Runner(self._file, inputs, outputs, self._threads)
        except _native.Failure as failure:
            raise self._explain(failure) from None
        runner.seed(int.from_bytes(os.urandom(8)))
        self._runner = self._runner or runner  # Another thread may have been quicker.
        self._apply_limit()
        return self._runner

    def _apply_limit(self) -> None:
        if self._runner:
            self._runner.limit_memory(min(self._memory_limit or 0, _MAX_BYTES))

    def _sealed(self) -> Iterator[bytes | memoryview]:
        self._require_intact()
        yield from format.sealed(self._file)
        self._require_intact()

    def _require_intact(self) -> None:
        if format.stamp(self._file) != self._stamp:
            raise FileError("the model's file was written over while in use; open it again, and replace it by renaming")

    def _explain(self, failure: _native.Failure | MemoryError) -> Error:
        if isinstance(failure, MemoryError):
            return Error("out of memory while copying the inputs or the outputs; try smaller inputs")
        status, message = failure.args
        if status == Status.WRONG_CPU:
            target = printable(self._facts["target"])
            return Error(f"the model is for {target}, which this CPU cannot run; compile it for 'host'")
        return _ERRORS.get(status, Error)(message)


def thread_count(threads: object) -> int:
    """The runtime's spelling of a `threads` argument, in which 0 is the default."""
    if threads is None:
        return 0
    if not isinstance(threads, numbers.Integral) or int(threads) < 1:
        raise Error(f"threads must be a positive integer, or None for one on each core, not {threads!r}")
    return min(int(threads), MAX_THREADS)


def load(path: FilePath, *, threads: int | None = None) -> Model:
    """Open a .kiln. It is native code, so trust it as you would a shared library."""
    _require_path(path)
    try:
        file = _native.read_file(os.fsencode(path))
    except OSError as error:
        raise FileError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None
    return _verified(file, threads, repr(os.fspath(path)))


def _unpickle(data: bytes, threads: int | None) -> Model:
    """Saved pickles call it by this name."""
    return _verified(format.copied(np.frombuffer(data, np.uint8)), threads, "the pickled model")


def _verified(file: np.ndarray, threads: int | None, name: str) -> Model:
    try:
        _native.verify(file)
        return Model(file, threads)
    except _native.Failure as failure:
        raise FileError(f"cannot load {name}: {failure.args[1]}") from None
    except ValueError as error:
        raise FileError(f"cannot load {name}: the file is damaged, or from a newer Tensorkiln: {error}") from None


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a .kiln file, not {type(path).__name__}")
    if "\0" in os.fsdecode(path):
        raise FileError(f"{os.fspath(path)!r} is not a path, since it has a zero byte")
