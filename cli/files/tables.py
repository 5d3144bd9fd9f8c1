"""Which columns of a table are which inputs of a model."""

from __future__ import annotations

import difflib
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.abi import Kind
from ...runtime.signature import Port
from ...tools.wording import counted, listed, shown
from .cells import Cells, convert
from .encodings import STRAY_BYTE
from .hints import Hints, Unreadable

# What pandas and R call the labels of rows, and what an answer is often called.
_INDEX = re.compile(r"|unnamed_\d+(_\d+)?|index|level_\d+|id|row")
_ANSWER = re.compile(r"label|target|class")
_CHOOSE = "choose them with --columns A,B,C or --columns FIRST..LAST"
Choice = dict[Port, list[int]]


@dataclass(frozen=True)
class Table:
    """Rows of one length, each with its number in the file. `names` is None if there is no header."""

    names: Sequence[str] | None
    rows: Sequence[Sequence[object]]
    numbers: Sequence[int]
    has_points: bool = True

    def cells(self, column: int, port: Port) -> Cells:
        label = shown(self.names[column]) if self.names and self.names[column] else column + 1
        values = [row[column] for row in self.rows]
        return Cells(values, port.dtype, lambda row: f"row {self.numbers[row]}, column {label}")


def fold(name: str) -> str:
    """Without case or punctuation: skl2onnx turns "Length (cm)" into the input Length__cm_."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_") or name.strip()


def width_of(port: Port) -> int | None:
    """How many columns it takes, if that is fixed."""
    fixed = [x for x in (port.dims or ())[1:] if isinstance(x, int)]
    return math.prod(fixed) if port.dims is not None and len(fixed) == len(port.dims[1:]) else None


def number_in(name: str, port: Port) -> int | None:
    """Of a column such as x_3, x.3, x[3] or x3, for the port x."""
    match = re.fullmatch(re.escape(fold(port.name)) + "_?([0-9]{1,9})", fold(name))
    return int(match[1]) if match else None


def find_name(wanted: str, names: Sequence[str], rivals: Sequence[str] = ()) -> int | None:
    """A name that is spelt just as one of the `rivals` belongs to that one."""
    key, taken = fold(wanted), set(rivals) - {wanted}
    found = [number for number, name in enumerate(names) if name not in taken and fold(name) == key]
    if len(found) > 1:
        both = " and ".join(f"{number + 1} ({shown(names[number])})" for number in found[:2])
        raise Unreadable(f"columns {both} could each be {wanted!r}; remove or rename one")
    return found[0] if found else None


def arrays_of(table: Table, ports: Sequence[Port], hints: Hints) -> dict[str, np.ndarray]:
    choice = _choose(table, ports, hints)
    for port in choice:
        if port.kind is not Kind.TENSOR or (width_of(port) is None and len(port.dims or ()) > 2):
            raise Unreadable(f"a table cannot give {port.name!r} its form, {port.describe()}; use JSON or an .npz")
    runs = [table.cells(column, port) for port, columns in choice.items() for column in columns]
    arrays = iter(convert(runs, hints, table.has_points))
    return {
        port.name: _shaped(np.stack([next(arrays) for _ in columns], axis=1), port) for port, columns in choice.items()
    }


def _shaped(matrix: np.ndarray, port: Port) -> np.ndarray:
    if port.dims is None or len(port.dims) == 2:
        return matrix
    if not port.dims and matrix.size != 1:
        raise Unreadable(f"{port.name!r} is a single value, but the table has {counted(len(matrix), 'row')}")
    return matrix.reshape([-1, *map(int, port.dims[1:])] if port.dims else [])


def _choose(table: Table, ports: Sequence[Port], hints: Hints) -> Choice:
    names = table.names or ()
    if hints.columns:
        return _share(_listed_columns(names, hints.columns), ports)
    choice = {port: columns for port in ports if (columns := _named_columns(port, names, ports))}
    lacking = [port for port in ports if port not in choice and not port.is_optional]
    if choice and (not lacking or hints.role == "output"):
        used = {column for columns in choice.values() for column in columns}
        if unused := [name for column, name in enumerate(names) if name and column not in used]:
            hints.note(f"the model has no use for {counted(len(unused), 'column')}: {listed(unused)}")
        return choice
    if len(ports) == 1:
        return {ports[0]: _columns_in_order(table, ports[0], hints)}
    if not ports:
        raise Unreadable(f"the model has no {hints.role} left for it")
    raise Unreadable(_absence(lacking[0] if lacking else ports[0], table, hints))


def _absence(port: Port, table: Table, hints: Hints) -> str:
    wanted = repr(port.name) if width_of(port) == 1 else f"{port.name + '_0'!r}, {port.name + '_1'!r} and so on"
    if table.names is None:
        return f"it has no header, and the model has several {hints.role}s; add one, with {wanted} among the names"
    spellings = {fold(name): name for name in table.names}
    close = difflib.get_close_matches(fold(port.name), spellings, 1)
    found = f"the nearest is {shown(spellings[close[0]])}" if close else f"it has {listed(table.names)}"
    encoding = ", and its header is not UTF-8 (see --encoding)" * any(map(STRAY_BYTE.search, table.names))
    return f"it has no column {wanted} for the {hints.role} {port.describe()}; {found}{encoding}"


def _named_columns(port: Port, names: Sequence[str], ports: Sequence[Port]) -> list[int]:
    width, rivals = width_of(port), [other.name for other in ports]
    if width == 1 and (column := find_name(port.name, names, rivals)) is not None:
        return [column]
    taken = set(map(fold, rivals))
    numbered = sorted(
        (number, column)
        for column, name in enumerate(names)
        if (number := number_in(name, port)) is not None and fold(name) not in taken
    )
    numbers = [number for number, _ in numbered]
    is_whole = any(numbers == list(range(first, first + (width or len(numbers)))) for first in (0, 1))
    return [column for _, column in numbered] if is_whole else []


def _columns_in_order(table: Table, port: Port, hints: Hints) -> list[int]:
    """For a model that does not name its features. Whatever looks like something else stops it."""
    names, columns = table.names or (), list(range(len(table.rows[0])))
    index = list(itertools.takewhile(lambda name: _INDEX.fullmatch(fold(name)), names[:-1]))
    del columns[: len(index)]
    kept, width = names[len(index) :], width_of(port)
    # Two could be the halves of a number with a decimal comma.
    is_vector = len(port.dims or ()) == len(table.rows) == 1 and (
        port.dims == (len(columns),) or (table.names is None and len(columns) > 2)
    )
    if width not in (None, len(columns)) and not is_vector:
        found = counted(len(columns), "column") + f" besides the index {listed(index)}" * bool(index)
        remedy = f"{listed(kept)}; {_CHOOSE}" if kept else "no header; add one, to choose among them with --columns"
        commas = ", or give --decimal , if it has decimal commas" * (len(columns) == 2 * (width or 0))
        raise Unreadable(
            f"{hints.role} {port.name!r} is {port.describe()}, but the table has {found}: {remedy}{commas}"
        )
    _require_features(kept, hints)
    if kept:
        left_out = f", without the index {listed(index)}" * bool(index)
        hints.note(f"{hints.role} {port.name!r} takes {listed(kept)}, in the file's order{left_out}")
    return columns


def _require_features(names: Sequence[str], hints: Hints) -> None:
    if repeated := [name for name, count in Counter(name.strip() for name in names).items() if name and count > 1]:
        raise Unreadable(f"it has several columns named {shown(repeated[0])}; remove or rename all but one")
    # Sorting by name puts f10 before f2.
    numbered = [match for name in names if (match := re.fullmatch("([^0-9]*)([0-9]{1,9})", fold(name)))]
    numbers = [int(match[2]) for match in numbered]
    is_series = len(numbered) == len(names) and len({match[1] for match in numbered}) == 1
    if is_series and numbers != sorted(numbers) and min(numbers) < 2:
        raise Unreadable(f"its columns {listed(names)} are numbered in another order than they stand; {_CHOOSE}")
    if hints.role == "input" and (answers := [name for name in names if _ANSWER.fullmatch(fold(name))]):
        raise Unreadable(f"the column {shown(answers[0])} looks like an answer, not one of the features; {_CHOOSE}")


def _listed_columns(names: Sequence[str], entries: Sequence[str]) -> list[int]:
    def find(name: str) -> int:
        if (column := find_name(name, names, entries)) is None:
            raise Unreadable(f"--columns names {name!r}, but it has {listed(names) or 'no such header'}")
        return column

    columns: list[int] = []
    for entry in entries:
        first, dots, last = entry.partition("..")
        span = range(find(first), find(last) + 1) if dots and entry not in names else [find(entry)]
        if not span:
            raise Unreadable(f"--columns {entry} runs backwards")
        columns += span
    return columns


def _share(columns: list[int], ports: Sequence[Port]) -> Choice:
    """Each takes as many as it needs, in the model's order."""
    widths = [width_of(port) or len(columns) for port in ports]
    if sum(widths) != len(columns):
        wanted = ", ".join(f"{port.name!r} {port.describe()}" for port in ports)
        raise Unreadable(f"--columns chooses {counted(len(columns), 'column')}, but the model takes {wanted}")
    ends = itertools.accumulate(widths)
    return {port: columns[end - width : end] for port, width, end in zip(ports, widths, ends, strict=True)}
