"""What a model was compiled from, kept so that it can be compiled again without costing its size in memory.

A file is parsed only to learn which external files it names, and the cache remembers that.
"""

from __future__ import annotations

import itertools
import mmap
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime.bundles import Bundle, Encoded, find_external
from ..runtime.digests import digest_of
from ..runtime.errors import Error
from ..runtime.files import map_file
from ..runtime.forking import holding_forks

if TYPE_CHECKING:
    from ..compiler.frontend.reading import Source
    from .cache import Cache

_SMALL_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Origin:
    """A large file is known by its `path`. Anything else is held as `parts`: the model, then its external files.

    `locations` are those of the external files that could be read, and `named` all that a file names.
    """

    digest: str
    locations: tuple[str, ...]
    parts: Sequence[Encoded] = ()
    path: Path | None = None
    named: tuple[str, ...] = ()
    model_digest: str = ""

    @staticmethod
    def of(source: Source, cache: Cache | None = None) -> Origin | None:
        """None if the source cannot be read whole. Compiling it says why, where that matters."""
        try:
            if isinstance(source, str | os.PathLike):
                return _of_file(Path(source).absolute(), cache)
            bundle = source if isinstance(source, Bundle) else Bundle(_encoded(source), {})
            digest = _digest(digest_of(bundle.model), bundle)
        except (Error, ValueError):
            return None
        return _holding(digest, tuple(bundle.files), _parts(bundle))

    @property
    def is_large(self) -> bool:
        return self.path is not None or not _are_small(self.parts)

    def remember(self, cache: Cache) -> None:
        """Spares the next reading of this file its parsing. Only for one that `is_still` what it was."""
        if self.model_digest:
            cache.write(_key_of_names(self.model_digest), pickle.dumps(self.named))

    def source(self) -> Source | None:
        """None if it was a file, and has changed or gone."""
        if not (parts := self._current_parts()):
            return None
        return self.path or Bundle(parts[0], dict(zip(self.locations, parts[1:], strict=True)))

    def is_still(self, source: Source) -> bool:
        return not isinstance(source, str | os.PathLike) or bool(self._reread(Path(source)))

    def _current_parts(self) -> Sequence[Encoded]:
        return self._reread(self.path) if self.path else self.parts

    def _reread(self, path: Path) -> Sequence[Encoded]:
        try:
            bundle = Bundle(map_file(path).data, _external_files(path, self.named))
        except Error:
            return ()
        return _parts(bundle) if _digest(digest_of(bundle.model), bundle) == self.digest else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _holding, (self.digest, self.locations, [bytes(part) for part in self._current_parts()])


def _of_file(path: Path, cache: Cache | None) -> Origin:
    model = map_file(path).data
    model_digest = digest_of(model)
    if cache and (record := cache.read(_key_of_names(model_digest))):
        named = pickle.loads(record)
    else:
        with holding_forks():
            from ..compiler.frontend.reading import locations_in
        named = locations_in(model)
    bundle = Bundle(model, _external_files(path, named))
    digest = _digest(model_digest, bundle)
    locations = tuple(bundle.files)
    is_small = _are_small(_parts(bundle))
    origin = _holding(digest, locations, _parts(bundle)) if is_small else Origin(digest, locations, path=path)
    return replace(origin, named=named, model_digest=model_digest)


def _key_of_names(model_digest: str) -> str:
    return f"external files of {model_digest}"


def _external_files(path: Path, named: Sequence[str]) -> dict[str, Encoded]:
    """Those that can be read. If the import needs another, it will say what is wrong with it."""
    files: dict[str, Encoded] = {}
    for location in named:
        with suppress(Error):
            files[location] = map_file(find_external(path, location)).data
    return files


def _encoded(source: object) -> Encoded:
    if isinstance(source, Encoded):
        return source
    from google.protobuf.message import EncodeError
    from onnx import ModelProto

    with suppress(EncodeError):  # A message of over 2 GB has no encoding.
        if isinstance(source, ModelProto):
            return source.SerializeToString()
    raise ValueError


def _parts(bundle: Bundle) -> list[Encoded]:
    return [bundle.model, *bundle.files.values()]


def _digest(model_digest: str, bundle: Bundle) -> str:
    return digest_of(model_digest, repr(tuple(bundle.files)), *bundle.files.values())


def _are_small(parts: Sequence[Encoded]) -> bool:
    return sum(memoryview(part).nbytes for part in parts) <= _SMALL_BYTES


def _holding(digest: str, locations: tuple[str, ...], parts: Sequence[Encoded]) -> Origin:
    """Saved pickles call it by this name."""
    on_disk = None if _are_small(parts) else _set_aside(parts)
    return Origin(digest, locations, on_disk or [bytes(part) for part in parts])


def _set_aside(parts: Sequence[Encoded]) -> list[memoryview] | None:
    """In a file with no name, which takes no memory until it is read. None where no such file can be written."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as file:
            ends = list(itertools.accumulate(map(file.write, parts), initial=0))
            file.flush()
            pages = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError:
        return None
    return [pages[start:end] for start, end in itertools.pairwise(ends)]
