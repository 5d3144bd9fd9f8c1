"""Threads for work that releases the GIL: hashing, reading and copying large arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from . import _native

T = TypeVar("T")
R = TypeVar("R")
# More would only queue for memory.
_MOST_THREADS = 8


def map_on_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The caller works too. Unlike an executor, this still works while Python exits, or where no thread can start."""
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    unclaimed = iter(range(len(items)))

    def work() -> None:
        try:
            for number in unclaimed:
                if errors:
                    return
                results[number] = function(items[number])
        except BaseException as error:
            errors.append(error)

    helpers = []
    with suppress(RuntimeError):
        for _ in range(min(_native.core_count(), _MOST_THREADS, len(items)) - 1):
            helper = threading.Thread(target=work, daemon=True)
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[number] for number in range(len(items))]
