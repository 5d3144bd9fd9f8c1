"""Keeps a large model from being resident several times over while its weights are packed."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from .files import on_huge_pages

_LARGE_BYTES = 1 << 20


def on_own_pages(array: np.ndarray) -> np.ndarray:
    """A copy whose memory returns to the system as soon as it is dropped, which `malloc` does not promise."""
    if array.nbytes < _LARGE_BYTES:
        return array
    copy = np.ndarray(array.shape, array.dtype, on_huge_pages(mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY)))
    copy[...] = array
    return copy


def release_file_pages(array: np.ndarray) -> None:
    """If it is a view of a mapped file. Pages that are needed again come back from the system's cache."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    # Pages that can be written may hold what no file does.
    if array.nbytes >= _LARGE_BYTES and isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
        with suppress(AttributeError, OSError):
            owner.madvise(mmap.MADV_DONTNEED)
