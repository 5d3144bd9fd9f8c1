"""Values, lists and counts as they stand in a message."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_LISTED, _LONGEST_SHOWN = 6, 60


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def listed(names: Sequence[object]) -> str:
    if len(names) <= _MOST_LISTED:
        return ", ".join(map(shown, names))
    return f"{listed(names[: _MOST_LISTED - 2])}, ..., {shown(names[-1])}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
