"""Spares a compilation most of Python's garbage collections."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN = 200_000
_lock = threading.Lock()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The compiler makes millions of objects that live to the end, and each collection would visit them again.

    Of threads that compile at once, the first sets the threshold and restores it.
    """
    first, *others = gc.get_threshold()
    if not 0 < first < _ALLOCATIONS_BETWEEN or not _lock.acquire(blocking=False):
        yield
        return
    try:
        gc.set_threshold(_ALLOCATIONS_BETWEEN, *others)
        yield
    finally:
        gc.set_threshold(first, *others)
        _lock.release()
