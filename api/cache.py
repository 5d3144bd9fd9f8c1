"""Keeps compiled models on disk, and smaller records beside them: kernels, and facts about ONNX files.

The cache is never needed: whatever goes wrong with it costs a recompilation and nothing else. So nothing is synced
to disk, and everything that is read is checked.
"""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from ..runtime import _native, format
from ..runtime.bundles import Encoded
from ..runtime.digests import compiler_digest, digest_of
from ..runtime.errors import Error
from ..runtime.model import Model
from ..runtime.pages import fresh_pages
from ..runtime.threads import map_on_threads

_DEFAULT_MEGABYTES = 4096
# Eviction looks at every file.
_MOST_FILES = 10_000
_PIECE_BYTES = 4 << 20
_MODEL, _RECORD, _DRAFT, _LOCK = ".cached.kiln", ".cached", ".part", ".cached.lock"
# A draft or a lock this old was left by a process that was killed.
_ABANDONED_SECONDS = 3600
# The process that has the lock may have been stopped.
_PATIENCE_SECONDS, _POLL_SECONDS = 120, 0.02


class Cache:
    """A key is any text. The compiler's own digest is added to it."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit

    @staticmethod
    def open() -> Cache | None:
        """The one that the environment names, unless it is turned off or cannot be used."""
        limit = _limit()
        folder = _trusted_folder() if limit else None
        return None if folder is None else Cache(folder, limit)

    def read(self, key: str) -> bytes | None:
        path = self._path(key, _RECORD)
        with suppress(OSError):
            contents = path.read_bytes()
            record = contents[hashlib.sha256().digest_size :]
            if contents.startswith(_seal(path, record)):
                _mark_as_used(path)
                return record
        return None

    def write(self, key: str, record: bytes) -> None:
        path = self._path(key, _RECORD)
        _replace(path, [_seal(path, record), record])

    def load(self, key: str, threads: int | None) -> Model | None:
        path = self._path(key, _MODEL)
        with suppress(OSError, ValueError, _native.Failure):
            contents = _copy_of(path)
            seal = _seal(path)
            if contents[-len(seal) :].tobytes() == seal:
                file = contents[: -len(seal)]
                _native.verify(file)
                _mark_as_used(path)
                return Model(file, threads)
        return None

    def save(self, key: str, model: Model) -> None:
        path = self._path(key, _MODEL)
        fits = model._file.nbytes < self._limit
        self._evict(self._limit - model._file.nbytes if fits else self._limit)
        if fits:
            _replace(path, [*format.sealed(model._file), _seal(path)])

    @contextmanager
    def taking_turns(self, key: str) -> Iterator[None]:
        """Waits for a process that is making the same entry. A lock ends with its process, and no fork has it."""
        with ExitStack() as cleanup:
            if sys.platform != "win32":
                with suppress(OSError):
                    path = self._path(key, _LOCK)
                    lock = cleanup.enter_context(open(path, "ab"))
                    deadline = time.monotonic() + _PATIENCE_SECONDS
                    while not _try_lock(lock.fileno()) and time.monotonic() < deadline:
                        time.sleep(_POLL_SECONDS)
                    cleanup.callback(_remove, path)
            yield

    def _path(self, key: str, suffix: str) -> Path:
        return self._folder / (digest_of(compiler_digest(), key) + suffix)

    def _evict(self, room: int) -> None:
        """Keeps what was used last. Another process may be doing the same."""
        entries = []
        with suppress(OSError), os.scandir(self._folder) as files:
            for file in files:
                with suppress(FileNotFoundError):
                    facts = file.stat()
                    if file.name.endswith((_MODEL, _RECORD)):
                        entries.append((facts.st_mtime_ns, facts.st_size, file.path))
                    elif _is_temporary(file.name) and time.time() - facts.st_mtime > _ABANDONED_SECONDS:
                        _remove(file.path)
        for count, (_, size, path) in enumerate(sorted(entries, reverse=True)):
            room -= size
            if room < 0 or count >= _MOST_FILES:
                _remove(path)


def _seal(path: Path, record: bytes = b"") -> bytes:
    """Ties contents to their name. A model has a checksum of its own."""
    return hashlib.sha256(path.name.encode() + record).digest()


def _copy_of(path: Path) -> np.ndarray:
    """A copy gets huge pages as a fresh compilation does, which a mapped file may not."""
    contents = fresh_pages(path.stat().st_size)

    def read_piece(start: int) -> None:
        with open(path, "rb") as file:
            file.seek(start)
            file.readinto(contents[start : start + _PIECE_BYTES].data)

    map_on_threads(read_piece, range(0, contents.size, _PIECE_BYTES))
    return contents


def _replace(path: Path, pieces: Iterable[Encoded]) -> None:
    draft = path.with_name(f".{os.urandom(8).hex()}{_DRAFT}")
    try:
        with suppress(OSError):
            with open(draft, "xb") as file:
                file.writelines(pieces)
            _mark_as_used(draft)
            os.replace(draft, path)
    finally:
        _remove(draft)


def _is_temporary(name: str) -> bool:
    return name.endswith(_LOCK) or (name.startswith(".") and name.endswith(_DRAFT))


def _remove(path: Path | str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _mark_as_used(path: Path) -> None:
    """The file system's own clock ticks too seldom to order a write and the read that follows it."""
    now = time.time_ns()
    with suppress(OSError):
        os.utime(path, ns=(now, now))


def _try_lock(descriptor: int) -> bool:
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _limit() -> int:
    text = os.environ.get("TENSORKILN_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not (text.isascii() and text.isdigit()):
        raise Error(f"TENSORKILN_CACHE_MB must be a number of megabytes, or 0 for no cache, not {text!r}")
    return int(text) << 20


def _trusted_folder() -> Path | None:
    """An entry is native code, so a folder that someone else can write to is used only on the user's word."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = Path(os.environ.get("TENSORKILN_CACHE_DIR") or Path(home, "tensorkiln").expanduser())
        folder.mkdir(0o700, parents=True, exist_ok=True)
        facts = folder.stat()
    except (OSError, RuntimeError):
        return None
    is_shared = hasattr(os, "geteuid") and (facts.st_uid != os.geteuid() or facts.st_mode & 0o022)
    if is_shared and os.environ.get("TENSORKILN_CACHE_TRUST") != "1":
        _warn_of(folder)
        return None
    return folder


@functools.cache
def _warn_of(folder: Path) -> None:
    import logging

    logging.getLogger("tensorkiln").warning(
        "Tensorkiln compiles every model anew, since other users can write to its cache %r. Make the folder private, "
        "or set TENSORKILN_CACHE_TRUST=1 if you would run their code.",
        str(folder),
    )
