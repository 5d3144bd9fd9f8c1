"""Keeps compiled models on disk, so that compiling the same thing again is only a read.

The cache is never needed: whatever goes wrong with it costs a recompilation and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import time
from collections.abc import Callable
from pathlib import Path

from ..runtime import format
from ..runtime.errors import Error
from ..runtime.model import Model, load
from .origin import digest_of

_DEFAULT_MEGABYTES = 4096
# A quicker compilation is not worth a file.
_LEAST_SECONDS = 0.25
_PACKAGE = Path(__file__).parent.parent


def cached(
    content: str, options: object, is_unchanged: Callable[[], bool], threads: int | None, build: Callable[[], Model]
) -> Model:
    """What `build` gives, which must follow from the digest of the model's `content` and the `repr` of the `options`.

    `is_unchanged` says afterwards whether that digest still holds, since a file may be written at any time.
    """
    limit = _limit()
    if not limit or (folder := _private_folder()) is None:
        return build()
    entry = folder / f"{digest_of(text.encode() for text in (_compiler_digest(), repr(options), content))}.cached.kiln"
    with contextlib.suppress(Error, OSError):
        # A copy gets huge pages as a fresh compilation does, which a mapped file may not.
        model = Model(format.copied(load(entry)._file), threads)
        _mark_as_used(entry)
        return model
    start = time.perf_counter()
    model = build()
    with contextlib.suppress(Error, OSError):
        is_worth_keeping = time.perf_counter() - start >= _LEAST_SECONDS and model._file.nbytes <= limit
        if is_worth_keeping and is_unchanged():
            _evict(folder, limit - model._file.nbytes)
            model.save(entry)
            _mark_as_used(entry)
    return model


def _mark_as_used(entry: Path) -> None:
    """The file system's own clock ticks too seldom to order a write and the read that follows it."""
    with contextlib.suppress(OSError):
        os.utime(entry, ns=(now := time.time_ns(), now))


def _limit() -> int:
    text = os.environ.get("TENSORKILN_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not (text.isascii() and text.isdigit()):
        raise Error(f"TENSORKILN_CACHE_MB must be a number of megabytes, or 0 for no cache, not {text!r}")
    return int(text) << 20


def _private_folder() -> Path | None:
    """An entry is native code, so a folder that someone else can write to is not used."""
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(os.environ.get("TENSORKILN_CACHE_DIR") or home / "tensorkiln")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        facts = folder.stat()
    except (OSError, RuntimeError):
        return None
    is_shared = hasattr(os, "geteuid") and (facts.st_uid != os.geteuid() or facts.st_mode & 0o022)
    return None if is_shared else folder


@functools.cache
def _compiler_digest() -> str:
    sources = sorted(
        file for top in ("api", "compiler", "runtime", "targets") for file in (_PACKAGE / top).rglob("*.py")
    )
    versions = [importlib.metadata.version(name).encode() for name in ("llvmlite", "ml_dtypes", "numpy", "onnx")]
    return digest_of([*versions, *(file.read_bytes() for file in sources)])


def _evict(folder: Path, room: int) -> None:
    """Keeps the entries that were used last. Another process may be doing the same."""
    entries = []
    for entry in folder.glob("*.cached.kiln"):
        with contextlib.suppress(FileNotFoundError):
            entries.append((entry.stat(), entry))
    for facts, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        room -= facts.st_size
        if room < 0:
            entry.unlink(missing_ok=True)
