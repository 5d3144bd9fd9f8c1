"""Finds the table in a CSV file: its separator, its header and its rows."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...runtime.signature import Port
from ...tools.wording import counted, listed
from .cells import MISSING, looks_numeric
from .hints import Hints, Unreadable
from .tables import Table, fold, number_in, width_of

# No text holds it, so with this for a separator each line is one cell.
_WHOLE_LINE = "\0"
# Of two that split a file equally well, the first is less likely to stand inside a cell.
_SEPARATORS = ("\t", ";", "|", ",", " ", _WHOLE_LINE)
_SAMPLE_ROWS = 50
_YEAR = re.compile("(19|20)[0-9][0-9]")
_TOTALS = {"total", "totals", "grand_total", "sum", "summe", "gesamt", "totale", "totaal"}
IsWanted = Callable[[str], bool]


class _Row(NamedTuple):
    """It stands on the lines from `number` to `last`."""

    number: int
    last: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_number(self) -> bool:
        """Or has only missing ones. A single "Na" among other words is sodium."""
        return any(map(looks_numeric, self.cells)) or all(cell.strip().casefold() in MISSING for cell in self.cells)


def read_table(text: str, ports: Sequence[Port], hints: Hints) -> Table:
    # DOS ended files so, and `numpy.savetxt` writes its header as a comment.
    text = text.rstrip("\x1a").removeprefix("# ")
    is_wanted = _wanted_names(ports, hints)
    if declared := re.match(r'("?)sep=(.)\1\2*(?=[\r\n])', text, re.IGNORECASE):
        separator, text = declared[2], text[declared.end() :]
    else:
        separator = _find_separator(text, is_wanted, hints)
    # After a comma and a space in the header, the space is not part of a cell.
    first = max(_sample(text, separator)[:3], key=lambda row: row.filled, default=_Row(0, 0, []))
    is_spaced = len(first.cells) > 1 and all(cell.startswith(" ") for cell in first.cells[1:])
    rows = list(_rows(text, separator, is_spaced, strict=True))
    if not any(cell.strip(" ,;|\t") for row in rows for cell in row.cells):
        raise Unreadable("it is empty")

    start, has_header = _find_start(rows, is_wanted, ports, hints)
    title, body = rows[:start], rows[start + has_header :]
    header = rows[start] if has_header else None
    if not body:
        raise Unreadable(f"it has no rows of data below its header, in row {rows[start].number}")
    for row in title:
        if row.has_number and row.filled >= body[0].filled and looks_numeric(row.cells[0] or "0"):
            raise Unreadable(
                f"row {row.number} looks like data, but stands above the header in row {rows[start].number}"
            )
    if len(body) > 1 < len(body[-1].cells) and fold(body[-1].cells[0]) in _TOTALS:
        raise Unreadable(f"row {body[-1].number} looks like the totals of the others; remove it")
    if title:
        hints.note(f"skipped {counted(len(title), 'row')} above the table, which starts in row {rows[start].number}")
    if gaps := [above.last + 1 for above, row in itertools.pairwise(rows[start:]) if row.number > above.last + 1]:
        hints.note(f"skipped the empty rows inside the table, the first being row {gaps[0]}")
    return _table(header, body, has_points=separator in ", ")


def _rows(text: str, separator: str, is_spaced: bool = False, strict: bool = False) -> Iterator[_Row]:
    """Those that are not empty. A lone "" is how a missing value is written in a file of one column."""
    lines: Iterator[str] = io.StringIO(text, newline="")
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced or separator == " ", strict=strict)
    number = 1
    try:
        for cells in reader:
            if cells == [""] or any(map(str.strip, cells)):
                yield _Row(number, reader.line_num, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(f"row {number} has a quotation mark that does not pair up, or a huge cell ({error})") from None


def _sample(text: str, separator: str) -> list[_Row]:
    with suppress(Unreadable):
        return list(itertools.islice(_rows(text, separator), _SAMPLE_ROWS))
    return []


def _wanted_names(ports: Sequence[Port], hints: Hints) -> IsWanted:
    if hints.columns:
        chosen = {fold(name) for entry in hints.columns for name in (entry, *entry.split(".."))}
        return lambda cell: fold(cell) in chosen
    names = {fold(port.name) for port in ports if width_of(port) == 1}
    wide = [port for port in ports if width_of(port) != 1]
    return lambda cell: fold(cell) in names or any(number_in(cell, port) is not None for port in wide)


def _named_header(rows: Sequence[_Row], is_wanted: IsWanted) -> tuple[int, int]:
    """The most names of inputs that any row has, and the first row that has so many."""
    counts = [len({*filter(is_wanted, row.cells)}) for row in rows[:_SAMPLE_ROWS]] or [0]
    return max(counts), counts.index(max(counts))


def _find_separator(text: str, is_wanted: IsWanted, hints: Hints) -> str:
    """That which shows the most names of inputs; failing any, that which gives the most rows with numbers."""
    samples = {separator: _sample(text, separator) for separator in _SEPARATORS}

    def by_names(separator: str) -> tuple[int, int, bool, bool]:
        rows = samples[separator]
        count, position = _named_header(rows, is_wanted)
        if not count:
            return 0, 0, False, False
        return count, -rows[position].number, len(rows[position].cells) > 1, separator == _WHOLE_LINE

    def by_numbers(separator: str) -> tuple[int, bool, int]:
        rows = [row for row in samples[separator] if len(row.cells) > 1 or separator == _WHOLE_LINE]
        return sum(row.has_number for row in rows), separator != hints.decimal, len(rows) * (separator not in " \0")

    # Spaces come last, since they would find a name among the words of a title.
    best = max((separator for separator in samples if separator != " "), key=by_names)
    if by_names(best)[0]:
        return best
    if by_names(" ")[0] > 1:
        return " "
    return max(samples, key=lambda separator: by_numbers(separator)[: 2 if by_numbers(separator)[0] else 3])


def _find_start(rows: list[_Row], is_wanted: IsWanted, ports: Sequence[Port], hints: Hints) -> tuple[int, bool]:
    """Where the table starts, below any title, and whether that row is a header."""
    count, position = _named_header(rows, is_wanted)
    if count:
        return position, True
    if len(ports) == 1 and ports[0].dtype == object:
        remedy = f"name the column {ports[0].name!r}, or choose the columns by their names with --columns"
        raise Unreadable(f"row {rows[0].number} may be a header or the first text; {remedy}")

    width = Counter(row.filled for row in reversed(rows[:_SAMPLE_ROWS])).most_common(1)[0][0]

    def is_above_data(row: _Row) -> bool:
        """A title may have a date or a year in a cell of its own."""
        first = next(filter(str.strip, row.cells), "0")
        return not row.has_number or (row.filled < width and not looks_numeric(first))

    above = list(itertools.takewhile(is_above_data, rows[:_SAMPLE_ROWS]))
    headers = [number for number, row in enumerate(above) if not row.has_number and row.filled >= min(width, 2)]
    if len(above) == len(rows[:_SAMPLE_ROWS]):
        return (headers[0] if headers else 0), True
    if headers:
        return max(headers, key=lambda number: (min(above[number].filled, width), -number)), True
    start = next(number for number, row in enumerate(rows) if row.has_number)
    return start, _is_header_of_numbers(rows[start], rows[start + 1 : start + _SAMPLE_ROWS], hints)


def _is_header_of_numbers(first: _Row, others: list[_Row], hints: Hints) -> bool:
    """Only the 0,1,2 that pandas writes is known to be one. Years and even steps leave it in doubt."""
    if not others:
        return False
    cells = [cell.strip() for cell in itertools.dropwhile(lambda cell: not looks_numeric(cell), first.cells)]
    numbers = list(map(int, cells)) if all(re.fullmatch("0|[1-9][0-9]{0,8}", cell) for cell in cells) else []
    below = [cell.strip() for row in others for cell in row.cells]
    stands_out = len(numbers) > 2 and not any(cell.lstrip("-").isdigit() for cell in below)
    if numbers and numbers == list(range(len(numbers))):
        if stands_out or len(numbers) < len(first.cells):
            hints.note(f"took row {first.number}, which counts the columns from 0, for the header")
            return True
        cause = f"row {first.number} is {listed(numbers)}, which may be data or the header that pandas writes"
        raise Unreadable(f"{cause}; make the first row the names of the columns")
    steps = {after - before for before, after in itertools.pairwise(numbers)}
    are_years = all(map(_YEAR.fullmatch, cells)) and not all(map(_YEAR.fullmatch, below))
    if steps and 0 not in steps and (are_years or (stands_out and len(steps) == 1)):
        remedy = f"if it is a header, give --columns {cells[0]}..{cells[-1]}; if not, put one above it"
        raise Unreadable(f"row {first.number} is {listed(numbers)}, which may be data or a header; {remedy}")
    hints.note(f"found no header, so row {first.number} is data")
    return False


def _table(header: _Row | None, body: list[_Row], has_points: bool) -> Table:
    """Without the empty columns to its left and right, which a spreadsheet may write."""
    names = None if header is None else [cell.strip() for cell in header.cells]
    width = len(body[0].cells)
    if names is not None and (any(names[width:]) or body[0].filled > len(names)):
        width = len(names)
    for row in body:
        if len(row.cells) != width:
            model = "the header" if names is not None and len(names) == width else f"row {body[0].number}"
            cause = f"row {row.number} has {counted(len(row.cells), 'cell')}, but {model} has {width}"
            raise Unreadable(cause + "; a cell that holds the separator needs quotes" * (len(row.cells) > width))
        if header and row.cells == header.cells and header.filled > 1 and not header.has_number:
            raise Unreadable(f"row {row.number} repeats the header; remove it")

    titles = [*(names or []), *[""] * width][:width]
    used = [n for n in range(width) if titles[n] or any(row.cells[n].strip() for row in body)] or [0]
    first, end = used[0], used[-1] + 1
    if names is not None and any(titles) and not titles[end - 1]:
        number = next(row.number for row in body if row.cells[end - 1].strip())
        raise Unreadable(f"row {number} has a value in column {end}, beyond the header; its cells may have shifted")
    rows, numbers = [row.cells[first:end] for row in body], [row.number for row in body]
    return Table(None if names is None else titles[first:end], rows, numbers, has_points)
