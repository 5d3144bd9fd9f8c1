"""From the cells of a table, or the values of a JSON list, to arrays of a model's types."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from ...tools.wording import counted, shown
from .encodings import STRAY_BYTE
from .hints import Hints, Unreadable

MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "?"}
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
# Excel writes these in its own language.
_TRUTHS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda", "истина"), 1),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "fałsz", "ложь"), 0),
}
# Spaces of several widths and the Swiss apostrophes. The last is the no-break space of the code pages.
_GROUP_MARKS = " \xa0\u2009\u202f'\u2019\udca0"
_OTHER_MARK = {".": ",", ",": "."}
_MINUS = "\u2212"


def _number_pattern(decimal: str) -> re.Pattern[str]:
    """Groups have three digits, or in India two before the last."""
    mark, group = re.escape(decimal), f"[{_OTHER_MARK[decimal]}{_GROUP_MARKS}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group})\d{{3}}(?:\1\d{{3}})*|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return re.compile(rf"[+{_MINUS}-]?(?:(?:{whole})(?:{mark}\d*)?|{mark}\d+)(?:[eE][+{_MINUS}-]?\d+)?", re.ASCII)


_NUMBERS = {mark: _number_pattern(mark) for mark in _OTHER_MARK}
_TO_PLAIN = {
    mark: str.maketrans({mark: ".", _MINUS: "-", **dict.fromkeys(other + _GROUP_MARKS)})
    for mark, other in _OTHER_MARK.items()
}


class Absent:
    """In place of a key that one JSON record lacks. That matters only if the model takes it."""

    def __repr__(self) -> str:
        return "nothing"


@dataclass(frozen=True)
class Cells:
    """Texts, or values from JSON, that are to be of one type. `place` says where each stands in its file."""

    values: Sequence[object]
    dtype: np.dtype[Any]
    place: Callable[[int], str]

    def quote(self, position: int) -> str:
        return f"{self.place(position)} holds {shown(self.values[position])}"


def looks_numeric(text: str) -> bool:
    """Loosely, so that a row with a damaged number is not taken for a header."""
    if _NOT_FINITE.fullmatch(text := text.strip()) or text.casefold() in _TRUTHS:
        return True
    return any(map(str.isdigit, text)) and not any(map(str.isalpha, re.sub(r"(?<=[\d.])[eE](?=[+-]?\d)", "", text)))


def convert(runs: Sequence[Cells], hints: Hints, has_points: bool) -> list[np.ndarray]:
    """All of a file's cells at once, since one decimal mark holds for all. `has_points` if 1.234 is surely below 2."""
    mark, evidence = _decimal_mark([run for run in runs if run.dtype != object], hints, has_points)
    blanks: list[tuple[Cells, int]] = []

    def array(run: Cells) -> np.ndarray:
        if (reals := _plain_reals(run, mark)) is not None:
            return _fitted(reals, run)
        parse = _text if run.dtype == object else _real if "float" in run.dtype.name else _integer
        values = []
        for position, value in enumerate(run.values):
            if isinstance(value, Absent):
                remedy = "fill it in, or drop the row" if parse is _integer else "write null if it is missing"
                raise Unreadable(f"{run.place(position)} is absent, though other rows have it; {remedy}")
            try:
                values.append(parse(value, mark))
            except ValueError as error:
                is_mixed = isinstance(value, str) and _marks_of(value) == [_OTHER_MARK[mark]]
                why = f"which does not have the decimal mark {mark!r}, as {evidence}" if is_mixed else error
                raise Unreadable(f"{run.quote(position)}, {why}") from None
            if values[-1] is None:
                blanks.append((run, position))
        return np.array(values, object) if run.dtype == object else _fitted(values, run)

    arrays = list(map(array, runs))
    if not hints.decimal and (grouped := next(_grouped(runs, mark), None)):
        hints.note(f"{grouped}, which was read as thousands, since {evidence}")
    if padded := next(_padded(runs), None):
        hints.note(f"{padded}, and its spaces were kept")
    if texts := next((run for run in runs if run.dtype == object and None in run.values), None):
        hints.note(f"read null as empty text, the first at {texts.place(texts.values.index(None))}")
    if blanks:
        run, position = blanks[0]
        hints.note(f"read {counted(len(blanks), 'missing value')} as NaN, the first at {run.place(position)}")
    return arrays


def _grouped(runs: Sequence[Cells], mark: str) -> Iterator[str]:
    """The cells that would be fractions, but for what another cell shows."""
    other = _OTHER_MARK[mark]
    for run in runs:
        for position, value in enumerate(run.values if run.dtype != object else ()):
            if isinstance(value, str) and other in value and other in _marks_of(value):
                yield run.quote(position)


def _padded(runs: Sequence[Cells]) -> Iterator[str]:
    """The texts with a space at an end, which would match no category."""
    for run in runs:
        for position, value in enumerate(run.values if run.dtype == object else ()):
            if isinstance(value, str) and value != value.strip(" "):
                yield run.quote(position)


def _marks_of(text: str) -> list[str]:
    """The decimal marks with which it is a number."""
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text.strip())]


def _decimal_mark(runs: Sequence[Cells], hints: Hints, has_points: bool) -> tuple[str, str]:
    """With what shows it. Only a number like 1,234 or 1.234 can be read both ways."""
    if hints.decimal:
        return hints.decimal, "--decimal says"
    doubt = None
    for run in runs:
        for position, value in enumerate(run.values):
            if isinstance(value, str) and ("," in value or "." in value):
                if len(marks := _marks_of(value)) == 1:
                    return marks[0], run.quote(position)
                if marks and not doubt and ("," in value or not has_points):
                    doubt = run.quote(position)
    if doubt:
        remedy = "say which is the decimal mark with --decimal , or --decimal ."
        raise Unreadable(f"{doubt}, whose mark may set off decimals or thousands; {remedy}")
    return ".", "is usual"


def _plain_reals(run: Cells, mark: str) -> list[float] | None:
    """The quick way, for a column of floats with nothing but digits, signs, exponents and the decimal mark."""
    texts = [value for value in run.values if isinstance(value, str)]
    is_text = len(texts) == len(run.values)
    if "float" in run.dtype.name and is_text and not re.search(f"[^0-9eE+{mark}-]", "".join(texts)):
        with suppress(ValueError):
            reals = [float(text.replace(",", ".")) for text in texts]
            return reals if all(map(math.isfinite, reals)) else None
    return None


def _plain(value: object, mark: str) -> str | float | None:
    """A number, or its text as Python reads it; None if it is missing."""
    if value is None or isinstance(value, int | float):
        return value
    if not isinstance(value, str):
        raise ValueError("where one number is expected")
    if _NUMBERS[mark].fullmatch(text := value.strip()):
        return text.translate(_TO_PLAIN[mark])
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    if (word := text.casefold()) in MISSING or word in _TRUTHS:
        return _TRUTHS.get(word)
    raise ValueError("which is not a number" + "; save it as a plain one, with no unit" * looks_numeric(text))


def _real(value: object, mark: str) -> float | None:
    if (plain := _plain(value, mark)) is None or isinstance(plain, float):
        return plain
    if math.isinf(number := float(plain if isinstance(plain, str) else Decimal(plain))):
        raise ValueError("which is too large for any float")
    return number


def _integer(value: object, mark: str) -> int:
    if (plain := _plain(value, mark)) is None:
        raise ValueError("but an integer cannot be missing; fill it in, or drop the row")
    try:
        number = Decimal(repr(plain) if isinstance(plain, float) else plain)
    except InvalidOperation:
        number = Decimal("nan")
    if not number.is_finite() or number != number.to_integral_value():
        raise ValueError("which is not an integer")
    if int(number.as_tuple().exponent) > 0:
        raise ValueError("an integer that may have lost its last digits; save it in full")
    return int(number)


def _text(value: object, mark: str) -> str:
    if value is None:
        return ""  # As a blank in a CSV file.
    if not isinstance(value, str):
        raise ValueError("where the model takes text; put it in quotes")
    if STRAY_BYTE.search(value):
        raise ValueError("which is not UTF-8; save the file as CSV UTF-8, or name its encoding: --encoding cp1252")
    # How exporters keep Excel from dropping leading zeros.
    return kept[1] if (kept := re.fullmatch(r'="([^"]*)"', value)) else value


def _fitted(numbers: list[Any], run: Cells) -> np.ndarray:
    if "float" in run.dtype.name:
        wide = np.array(numbers, np.float64)
        with np.errstate(over="ignore"):
            array = wide.astype(run.dtype)
        misfits = np.flatnonzero(np.isfinite(wide) & ~np.isfinite(array.astype(np.float64))).tolist()
    else:
        import ml_dtypes

        limits = None if run.dtype == bool else ml_dtypes.iinfo(run.dtype)  # type: ignore[no-untyped-call]
        low, high = (0, 1) if limits is None else (int(limits.min), int(limits.max))
        misfits = [position for position, number in enumerate(numbers) if not low <= number <= high]
    if misfits:
        raise Unreadable(f"{run.quote(misfits[0])}, which does not fit the model's {run.dtype}")
    return np.array(numbers, run.dtype)
