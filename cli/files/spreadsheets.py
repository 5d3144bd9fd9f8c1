"""Keeps text from being run or converted by a spreadsheet. Quotes do not; a leading apostrophe does."""

from __future__ import annotations

import re

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would take for something else.
_NOT_TEXT = re.compile(
    rf"""
      \s*+[=+\-@'\uff1d\uff0b\uff0d\uff20].* | [\t\r\n].*                      # a formula
    | \W*+\d[\d\W]*+(e[+-]?\d+|[ap]m?)?\s*                                     # a number, a date or a time
    | [\d\W]*+{_MONTH}\W*+\d[\d\W]* | \W*+\d[\d\W]*+{_MONTH}\W* | \d+-\d+-\d+T.*  # other dates
    | \s*(true|false)\s* | \#[A-Z/0]+[!?]?                                     # a truth value or an error
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


def guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NOT_TEXT.fullmatch(cell) else cell


def unguarded(cell: object) -> object:
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _NOT_TEXT.fullmatch(cell[1:]) else cell
