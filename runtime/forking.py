"""A child of `fork` has only the thread that forked, so a lock that another thread held stays locked for ever."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager

_lock = threading.RLock()


def holding_forks() -> AbstractContextManager[bool]:
    """Around a late import, since Python locks each module while it loads. A fork waits for the end."""
    return _lock


def _renew() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew)
