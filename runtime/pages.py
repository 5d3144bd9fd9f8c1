"""Memory straight from the system, so that a large model is not resident several times over while it is packed."""

from __future__ import annotations

import mmap
import sys
from contextlib import suppress

import numpy as np

_LARGE_BYTES = 1 << 20
_HUGE_PAGE_BYTES = 2 << 20
# Private to the process. Windows has no fork, and would keep a page twice over to copy it on writing.
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY


def on_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    """Where the system has them: weights are streamed in every run, and would not fit the TLB in small pages."""
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def fresh_pages(size: int) -> np.ndarray:
    """So many bytes of zeros, from the start of a page."""
    padded = size + -size % _HUGE_PAGE_BYTES if size > _HUGE_PAGE_BYTES else size
    return np.frombuffer(on_huge_pages(mmap.mmap(-1, padded, access=_PRIVATE)), np.uint8, size)


def on_own_pages(array: np.ndarray) -> np.ndarray:
    """A copy whose memory returns to the system as soon as it is dropped, which `malloc` does not promise."""
    if array.nbytes < _LARGE_BYTES:
        return array
    copy = np.ndarray(array.shape, array.dtype, on_huge_pages(mmap.mmap(-1, array.nbytes, access=_PRIVATE)))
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
