"""What every reader of a file is told, and how it objects."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


class Unreadable(Exception):
    """Why a file cannot be read with certainty. Whoever opened it adds its name."""


@dataclass(frozen=True)
class Hints:
    """`columns`, `decimal` and `encoding` are the user's word on what a file cannot say for itself.

    `note` hears of each reading that is likely but not certain. `is_known` says whether the model holds a text, and
    `role` is "input", or "output" where a file need not have them all.
    """

    columns: tuple[str, ...] = ()
    decimal: str | None = None
    encoding: str | None = None
    note: Callable[[str], None] = lambda _: None
    is_known: Callable[[str], bool] = lambda _: False
    role: str = "input"
