"""Reading and writing whole files, with errors that say which and why."""

from __future__ import annotations

import mmap
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .errors import FileError
from .pages import on_huge_pages

FilePath = str | os.PathLike[str]


def map_file(path: FilePath) -> np.ndarray:
    """The file's bytes, read-only, shared with every process that maps it.

    Windows would not let a mapped file be replaced or deleted, so there it is read.
    """
    try:
        with open(path, "rb") as file:
            if sys.platform == "win32":
                return np.frombuffer(file.read(), np.uint8)
            if os.fstat(file.fileno()).st_size == 0:
                return np.frombuffer(b"", np.uint8)
            return np.frombuffer(on_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), np.uint8)
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {os.fspath(path)!r}: {getattr(error, 'strerror', error)}") from None


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole. A device or a pipe is written as it is."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{secrets.token_hex(8)}.part")
        try:
            with open(draft, "xb") as file:
                with suppress(OSError):
                    os.chmod(draft, stat.S_IMODE(target.stat().st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None
