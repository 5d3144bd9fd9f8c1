"""Timing runs."""

from __future__ import annotations

import time
from collections.abc import Callable


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """The duration of each call, of as many as fit in `seconds` and at least one."""
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while not durations or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations
