"""What every reader of a file is told, and how it objects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MOST_LISTED, _LONGEST_SHOWN = 6, 60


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


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def listed(names: Sequence[object]) -> str:
    if len(names) <= _MOST_LISTED:
        return ", ".join(map(shown, names))
    return f"{listed(names[: _MOST_LISTED - 2])}, ..., {shown(names[-1])}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
