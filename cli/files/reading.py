"""From the files that a user names to values by name. What a file holds decides how it is read, not its suffix."""

from __future__ import annotations

import gzip
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...runtime.errors import Error, FileError
from ...runtime.signature import Port
from ...tools.wording import listed
from .array_files import name_in_pb, read_npy, read_npz, read_pb
from .csv_files import read_table
from .encodings import decode
from .hints import Hints, Unreadable
from .json_files import read_json
from .spreadsheets import unguarded
from .tables import arrays_of, fold

_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV UTF-8",
    b"PAR1\x15": "a Parquet file; save the table as CSV",
    b"\x89HDF": "an HDF5 file; save its arrays with numpy.savez",
    b"\x80\x04\x95": "a pickle, which could run any code; save its arrays with numpy.savez",
    b"\x80\x05\x95": "a pickle, which could run any code; save its arrays with numpy.savez",
    b"\x89PNG": "an image; prepare it as in training, and save the array with numpy.save",
    b"\xff\xd8\xff": "an image; prepare it as in training, and save the array with numpy.save",
    b"RIFF": "a sound or an image; prepare it as in training, and save the array with numpy.save",
}
_NPY, _ZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
# A CSV file may have a title in brackets.
_JSON_START = re.compile(r'\s*(\{|\[\s*([\[\]{"\d-]|null|true|false|NaN|Infinity))')


def read_values(sources: Sequence[str], ports: Sequence[Port], hints: Hints) -> dict[str, Any]:
    """Each source is a file, NAME=FILE, a folder of ONNX's test data, or - for standard input."""
    files = [file for source in sources for file in _files_of(source, ports, hints)]
    named = {port for _, port in files if port}
    rest = [port for port in ports if port not in named]
    protobufs = sorted((path for path, port in files if path.endswith(".pb") and not port), key=_number_of)
    values: dict[str, Any] = {}
    has_text = False
    for path, port in files:
        with _reading(path):
            data = _contents(path)
            if path.endswith(".pb"):
                position = protobufs.index(path) if not port and len(protobufs) == len(rest) else None
                found = _from_pb(data, port, position, rest)
            else:
                found = _from_file(path, data, [port] if port else rest, _about(path, hints), is_named=bool(port))
                has_text |= not data.startswith((_NPY, *_ZIP))
        if twice := [name for name in found if name in values]:
            raise Error(f"{hints.role} {twice[0]!r} is given twice, the second time by {path!r}")
        values |= found
    if hints.columns and not has_text:
        raise Error("--columns chooses among the columns of a CSV or JSON table, and arrays have no names for theirs")
    return values


def _files_of(source: str, ports: Sequence[Port], hints: Hints) -> list[tuple[str, Port | None]]:
    if os.path.isdir(source):
        if found := sorted(Path(source).glob(f"{hints.role}_*.pb")):
            return [(str(path), None) for path in found]
        raise FileError(f"the folder {source!r} has no {hints.role}_0.pb; name a file, or a folder of ONNX test data")
    if "=" not in source or os.path.exists(source):
        return [(source, None)]
    for port in ports:
        if source.startswith(f"{port.name}="):
            return [(source.removeprefix(f"{port.name}="), port)]
    names = listed([port.name for port in ports])
    raise Error(f"{source!r} is not a file, nor NAME=FILE with one of the {hints.role}s {names}")


def _number_of(path: str) -> int:
    return int(match[1]) if (match := re.search(r"([0-9]+)\.pb$", path)) else 0


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as cause:
        raise FileError(f"cannot read {path!r}: {cause}") from None


def _contents(path: str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def _about(path: str, hints: Hints) -> Hints:
    return replace(hints, note=lambda text: hints.note(f"{path}: {text}"))


def _nameless(ports: Sequence[Port]) -> Unreadable:
    return Unreadable(f"it has no name; give it as NAME=FILE, with one of {listed([x.name for x in ports])}")


def _from_pb(data: bytes, port: Port | None, position: int | None, ports: Sequence[Port]) -> dict[str, Any]:
    """By its own name; or by its file's number, where there is a file for every port."""
    name = name_in_pb(data)
    port = port or next((x for x in ports if x.name == name), None if position is None else ports[position])
    if not port and not name:
        raise _nameless(ports)
    return {port.name if port else name: read_pb(data, port)}


def _from_file(path: str, data: bytes, ports: Sequence[Port], hints: Hints, is_named: bool) -> dict[str, Any]:
    if data.startswith(_NPY):
        fitting = ports if len(ports) == 1 else [port for port in ports if port.name == Path(path).stem]
        if not fitting:
            raise _nameless(ports)
        return {fitting[0].name: read_npy(data)}
    if data.startswith(_ZIP):
        arrays = read_npz(data, ports)
        if is_named and len(arrays) != 1 and ports[0].name not in arrays:
            raise Unreadable(f"it has {listed([*arrays]) or 'no arrays'}, and none is {ports[0].name!r}")
        return {ports[0].name: arrays.get(ports[0].name, next(iter(arrays.values())))} if is_named else arrays
    if kind := next((kind for start, kind in _FOREIGN.items() if data.startswith(start)), None):
        raise Unreadable(f"it is {kind}")

    names = {fold(port.name) for port in ports} | set(map(fold, hints.columns))
    text = decode(data, replace(hints, is_known=lambda word: fold(word) in names or hints.is_known(word)))
    suffixes = Path(path.lower()).suffixes
    is_json = bool({".json", ".jsonl", ".ndjson"} & {*suffixes[-2:]})
    if is_json or _JSON_START.match(text):
        return read_json(text, ports, hints)
    table = read_table(text, ports, hints)
    if hints.role == "output":  # `run` may have written it.
        table = replace(table, rows=[list(map(unguarded, row)) for row in table.rows])
    return arrays_of(table, ports, hints)
