"""Cancelling runs from another thread."""

from __future__ import annotations

from . import _native


class Stop:
    """While it is set, a run that was given it fails as it starts, or at the next trip of a loop.

    Any number of runs, of any models, may share one.
    """

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        _native.cancel(self)

    def clear(self) -> None:
        self._is_set = False

    def __bool__(self) -> bool:
        return self._is_set
