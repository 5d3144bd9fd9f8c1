"""What a model was compiled from, kept so that it can be compiled again without costing its size in memory.

A worker that only runs a pickled model has no need of the compiler, so the frontend is imported late.
"""

from __future__ import annotations

import hashlib
import itertools
import mmap
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..runtime.errors import Error
from ..runtime.pages import release_file_pages

if TYPE_CHECKING:
    from ..compiler.frontend.external import Encoded
    from ..compiler.frontend.reading import Source

_SMALL_BYTES, _PIECE_BYTES = 4 << 20, 64 << 20


def digest_of(parts: Iterable[Encoded]) -> str:
    return hashlib.sha256(b"".join(map(_digest, parts))).hexdigest()


def _digest(part: Encoded) -> bytes:
    """In pieces, so that a mapped file is never all resident beside the model that was made of it."""
    digest, data = hashlib.sha256(), np.frombuffer(part, np.uint8)
    for start in range(0, data.size, _PIECE_BYTES):
        digest.update(data[start : start + _PIECE_BYTES].data)
        release_file_pages(data)
    return digest.digest()


@dataclass(frozen=True, eq=False)
class Origin:
    """A large file is known by its `path`. Anything else is held as `parts`: the model, then its external files."""

    digest: str
    locations: tuple[str, ...]
    parts: Sequence[Encoded] = ()
    path: Path | None = None

    @staticmethod
    def of(source: Source) -> Origin | None:
        """None if the source cannot be read whole. Compiling it says why, where that matters."""
        from google.protobuf.message import EncodeError

        try:
            digest, locations, parts = _read(source)
        except (Error, EncodeError, ValueError):  # A message of over 2 GB has no encoding.
            return None
        if isinstance(source, str | os.PathLike) and not _are_small(parts):
            return Origin(digest, locations, path=Path(source).absolute())
        return _holding(digest, locations, parts)

    def source(self) -> Source | None:
        """None if it was a file, and has changed or gone."""
        from ..compiler.frontend.reading import Bundle

        if not (parts := self._current_parts()):
            return None
        return self.path or Bundle(parts[0], dict(zip(self.locations, parts[1:], strict=True)))

    def is_still(self, source: Source) -> bool:
        return not isinstance(source, str | os.PathLike) or bool(self._reread(source))

    def _current_parts(self) -> Sequence[Encoded]:
        return self._reread(self.path) if self.path else self.parts

    def _reread(self, source: Source) -> Sequence[Encoded]:
        try:
            digest, _, parts = _read(source)
        except Error:
            return ()
        return parts if digest == self.digest else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self.digest, self.locations, [bytes(part) for part in self._current_parts()])


def _read(source: Source) -> tuple[str, tuple[str, ...], list[Encoded]]:
    from ..compiler.frontend.reading import bundled

    bundle = bundled(source)
    locations, parts = tuple(bundle.files), [bundle.model, *bundle.files.values()]
    return digest_of([repr(locations).encode(), *parts]), locations, parts


def _are_small(parts: Sequence[Encoded]) -> bool:
    return sum(memoryview(part).nbytes for part in parts) <= _SMALL_BYTES


def _holding(digest: str, locations: tuple[str, ...], parts: Sequence[Encoded]) -> Origin:
    on_disk = None if _are_small(parts) else _set_aside(parts)
    return Origin(digest, locations, on_disk or [bytes(part) for part in parts])


def _set_aside(parts: Sequence[Encoded]) -> list[memoryview] | None:
    """In a file with no name, which takes no memory until it is read. None where no such file can be written."""
    try:
        with tempfile.TemporaryFile() as file:
            ends = list(itertools.accumulate(map(file.write, parts), initial=0))
            file.flush()
            pages = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError:
        return None
    return [pages[start:end] for start, end in itertools.pairwise(ends)]
