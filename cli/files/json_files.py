"""Inputs from JSON: values by name, one bare list, or a table in any of the forms that pandas and servers use."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.abi import Kind
from ...runtime.signature import Port, numpy_dtype
from ...tools.wording import counted, listed, shown
from .cells import Absent, Cells, convert
from .hints import Hints, Unreadable
from .tables import Table, arrays_of, find_name, fold, width_of

# What TensorFlow Serving, KServe and MLflow put around a request.
_WRAPPERS = ("inputs", "instances", "dataframe_split", "dataframe_records", "data")
_SPACE = re.compile(r"\s*")
_MOST_AXES = 32
_MOST_CELLS_PER_VALUE = 100


def read_json(text: str, ports: Sequence[Port], hints: Hints) -> dict[str, Any]:
    try:
        document = _parse(text)
        # From json.dump(frame.to_json(), file).
        if isinstance(document, str) and re.match(r"\s*[\[{]", document):
            document = _parse(document)
        return _feeds(_unwrapped(document, ports), ports, hints)
    except RecursionError:
        raise Unreadable("it is nested too deeply") from None


def _parse(text: str) -> Any:
    """Several documents, as in JSON Lines, are a list of them."""
    decoder, documents, position = json.JSONDecoder(object_pairs_hook=_object, parse_float=_real), [], 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            document, position = decoder.raw_decode(text, space.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno} is not JSON ({error.msg.lower()})"
        raise Unreadable(f"{cause}, at {shown(text[error.pos :].partition(chr(10))[0] or 'the end')}") from None
    except ValueError:
        raise Unreadable("it has a number with thousands of digits") from None
    if not documents:
        raise Unreadable("it is empty")
    return documents[0] if len(documents) == 1 else documents


def _real(text: str) -> float:
    if math.isinf(number := float(text)):
        raise Unreadable(f"it has the number {shown(text)}, which is too large for any float")
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise Unreadable(f"an object has the key {shown(key)} twice; remove one")
    return members


def _unwrapped(document: Any, ports: Sequence[Port]) -> Any:
    names = {fold(port.name) for port in ports}
    while isinstance(document, dict) and not _is_split(document) and names.isdisjoint(map(fold, document)):
        keys = [key for key in _WRAPPERS if isinstance(document.get(key), list | dict)]
        others = [key for key in document if key not in ("schema", "signature_name", "id", "parameters", "index")]
        if not keys or others != keys[:1]:
            break
        document = document[keys[0]]
    if _all_are(dict, document) and all({"name", "shape", "data"} <= item.keys() for item in document):
        return _object([(str(item["name"]), _reshaped(item)) for item in document])
    return document


def _reshaped(tensor: dict[str, Any]) -> Any:
    try:
        return np.array(tensor["data"], object).reshape(tensor["shape"]).tolist()
    except (ValueError, TypeError):
        raise Unreadable(f"the data of {shown(tensor['name'])} does not fill {shown(tensor['shape'])}") from None


def _is_split(document: Mapping[str, Any]) -> bool:
    return isinstance(document.get("columns"), list) and isinstance(document.get("data"), list)


def _all_are(kind: Any, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _feeds(document: Any, ports: Sequence[Port], hints: Hints) -> dict[str, Any]:
    if isinstance(document, dict) and _is_split(document):
        names = list(map(str, document["columns"]))
        return arrays_of(_table(names, document["data"]), ports, hints)
    is_lone_map = len(ports) == 1 and bool(ports[0].key_code)
    if _all_are(dict, document) and not is_lone_map:
        document = _columns_of(document)
    if not isinstance(document, dict) or (is_lone_map and find_name(ports[0].name, [*document]) is None):
        if len(ports) != 1:
            example = ", ".join(f"{json.dumps(port.name)}: [...]" for port in ports[:2])
            raise Unreadable(f"it names no {hints.role}s, and the model has {len(ports)}; write {{{example}}}")
        if hints.columns:
            raise Unreadable("it has no names of columns for --columns to choose")
        document = {ports[0].name: document}
    if _all_are(dict, [*document.values()]) and not any(port.key_code for port in ports):
        document = _columns_of_grid(document, ports, hints)

    keys, rivals = [*document], [port.name for port in ports]
    found = {port: keys[n] for port in ports if (n := find_name(port.name, keys, rivals)) is not None}
    # A feature may have the name of the whole input, as x has in a table of x, y and z.
    is_feature = len(ports) == 1 < len(keys) and width_of(ports[0]) == len(keys) and _is_flat(document)
    is_partial = any(port not in found and not port.is_optional for port in ports)
    if found and not hints.columns and not is_feature and not (is_partial and _is_flat(document)):
        if unused := [key for key in keys if key not in found.values()]:
            hints.note(f"the model has no use for {listed(unused)}")
        return _values({port: document[key] for port, key in found.items()}, hints)
    if not _is_flat(document):
        raise Unreadable(f"it has {listed(keys) or 'nothing'}, but the model's {hints.role}s are {listed(rivals)}")
    return arrays_of(_table_of_columns(document), ports, hints)


def _is_flat(columns: Mapping[str, Any]) -> bool:
    """Whether each is a value or a list of values, as the columns of a table are."""
    cells = (cell for column in columns.values() for cell in (column if isinstance(column, list) else [column]))
    return bool(columns) and not any(isinstance(cell, list | dict) for cell in cells)


def _columns_of(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """By key, in whatever order each record has them."""
    keys = dict.fromkeys(key for record in records for key in record)
    if len(keys) * len(records) > _MOST_CELLS_PER_VALUE * sum(map(len, records)):
        raise Unreadable(f"its objects have few keys in common, so they are no table; it has {listed([*keys])}")
    return {key: [record.get(key, Absent()) for record in records] for key in keys}


def _columns_of_grid(grid: dict[str, dict[str, Any]], ports: Sequence[Port], hints: Hints) -> dict[str, list[Any]]:
    """Pandas writes an object for each column by default, and one for each row with orient="index"."""
    outer, inner = [*grid], [*next(iter(grid.values()))]
    wanted = {fold(name) for name in hints.columns or [port.name for port in ports]}
    tests: list[Callable[[list[str]], object]] = [
        lambda keys: len(wanted.intersection(map(fold, keys))),
        lambda keys: not all(key.isdigit() for key in keys),
        lambda keys: [len(keys)] == list(map(width_of, ports)),
    ]
    verdicts = [(test(outer), test(inner)) for test in tests]
    has_columns_outside = next((a > b for a, b in verdicts if a != b), None)  # type: ignore[operator]
    if has_columns_outside is None and len(outer) * len(inner) > 1:
        raise Unreadable('its outer keys may be rows or columns; save it with to_json(orient="records")')
    if not has_columns_outside:
        return _columns_of([*grid.values()])
    rows = _columns_of([*grid.values()])
    return {name: [row[number] for row in rows.values()] for number, name in enumerate(outer)}


def _table_of_columns(columns: Mapping[str, Any]) -> Table:
    lists = {name: column if isinstance(column, list) else [column] for name, column in columns.items()}
    (first, model), *others = lists.items()
    for name, column in others:
        if len(column) != len(model):
            raise Unreadable(f"{shown(name)} has {counted(len(column), 'value')}, but {shown(first)} has {len(model)}")
    return _table([*lists], [list(row) for row in zip(*lists.values(), strict=True)])


def _table(names: list[str], rows: list[Any]) -> Table:
    if not rows or not names:
        raise Unreadable("it has no rows")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise Unreadable(f"row {number} is {shown(row)}, but there are {counted(len(names), 'column')}")
    return Table(names, rows, range(1, len(rows) + 1))


def _values(given: Mapping[Port, Any], hints: Hints) -> dict[str, Any]:
    """In two steps, since the cells of all are converted together."""
    runs: list[Cells] = []
    arrays: list[np.ndarray] = []

    def tensor(value: Any, name: str, dtype: np.dtype[Any], port: Port | None = None) -> Callable[[], np.ndarray]:
        shape, cells = _flattened(value, name)
        runs.append(Cells(cells, dtype, lambda position: _path(name, position, shape)))
        number, fitted = len(runs) - 1, _with_rank(shape, port) if port else shape
        return lambda: arrays[number].reshape(fitted)

    def mapping(value: Any, name: str, port: Port) -> Callable[[], dict[Any, Any]]:
        entries = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(entries, dict):
            raise Unreadable(f"{name} is {shown(value)}, but the model takes {port.describe()}; write one object")
        keys = tensor([*entries], f"the keys of {name}", numpy_dtype(port.key_code))
        values = tensor([*entries.values()], f"the values of {name}", port.dtype)
        return lambda: dict(zip(keys().tolist(), values().tolist(), strict=True))

    def plan(value: Any, port: Port) -> Callable[[], Any]:
        name = repr(port.name)
        if value is None and port.is_optional:
            return lambda: None
        if port.kind is Kind.TENSOR:
            return tensor(value, name, port.dtype, port)
        if port.kind is Kind.MAP:
            return mapping(value, name, port)
        if not isinstance(value, list):
            raise Unreadable(f"{name} is {shown(value)}, but the model takes {port.describe()}; write a list")
        items = [
            mapping(item, f"{name}[{n}]", port) if port.key_code else tensor(item, f"{name}[{n}]", port.dtype)
            for n, item in enumerate(value)
        ]
        return lambda: [item() for item in items]

    plans = {port.name: plan(value, port) for port, value in given.items()}
    arrays += convert(runs, hints, has_points=True)
    return {name: finish() for name, finish in plans.items()}


def _path(name: str, position: int, shape: Sequence[int]) -> str:
    return name + "".join(f"[{number}]" for number in np.unravel_index(position, shape))


def _flattened(value: Any, name: str) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    cells = [value]
    while cells and isinstance(cells[0], list):
        for position, cell in enumerate(cells):
            if not isinstance(cell, list) or len(cell) != len(cells[0]):
                first = f"{_path(name, 0, shape)} is a list of {len(cells[0])}"
                raise Unreadable(f"{_path(name, position, shape)} is {shown(cell)}, but {first}")
        shape.append(len(cells[0]))
        cells = [item for cell in cells for item in cell]
    if len(shape) > _MOST_AXES:
        raise RecursionError
    return shape, cells


def _with_rank(shape: list[int], port: Port) -> list[int]:
    """A column lacks its last axis of 1, and a single example its first."""
    if port.dims is None or len(shape) >= len(port.dims):
        return shape
    if port.dims[len(shape) :] == (1,) and shape:
        return [*shape, 1]
    return [1] * (len(port.dims) - len(shape)) + shape if not shape or len(shape) == len(port.dims) - 1 else shape
