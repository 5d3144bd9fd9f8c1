"""A model's outputs as an .npz, an .npy, JSON or CSV."""

from __future__ import annotations

import csv
import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.errors import Error
from ...runtime.files import replacing
from ...tools.values import as_maps, flattened, portable
from ...tools.wording import counted
from .spreadsheets import guarded


def write_values(path: str, outputs: Mapping[str, Any]) -> None:
    """In the format that the suffix names, and otherwise as an .npz."""
    suffix = Path(path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".parquet", ".pb", ".jsonl", ".gz"):
        raise Error(f"cannot write {path!r}; outputs are written as .npz, .npy, .json, .csv or .tsv")
    with replacing(path) as file:
        if suffix == ".json":
            file.write(to_json(outputs).encode() + b"\n")
        elif suffix in (".csv", ".tsv"):
            text = _to_csv(outputs, "," if suffix == ".csv" else "\t")
            # Excel reads UTF-8 only after a mark.
            file.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))
        elif suffix == ".npy":
            if len(arrays := dict(flattened(outputs))) != 1:
                raise Error(f"an .npy holds one array, and there are {len(arrays)}; write an .npz, or use --tensor")
            np.lib.format.write_array(file, portable(*arrays.values()), allow_pickle=False)
        else:
            # Not through `numpy.savez`, whose own keywords a model may use as names.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in flattened(outputs):
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, portable(array), allow_pickle=False)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those are strings, which read back as numbers."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        items = _numbers(np.asarray(value))
        return items.tolist() if items.dtype.kind != "f" or np.isfinite(items).all() else _plain(items.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _numbers(array: np.ndarray) -> np.ndarray:
    """A float32 gets the fewest digits that read back as it: 0.1, not 0.10000000149011612."""
    array = array if array.dtype == object else portable(array)
    return array.astype(str).astype(np.float64) if array.dtype == np.float32 else array


def _to_csv(outputs: Mapping[str, Any], separator: str) -> str:
    """A row for each place along the first axis, with the columns NAME or NAME.0, NAME.1 and so on."""
    columns: list[tuple[str, str, list[Any]]] = []
    for output, value in outputs.items():
        if rows := as_maps(value):
            columns += [(output, f"{output}.{key}", [row[key] for row in rows]) for key in rows[0]]
            continue
        for name, array in flattened({output: value}):
            matrix = _numbers(np.atleast_1d(array)).reshape(array.shape[0] if array.ndim else 1, _width(array))
            numbered = enumerate(matrix.T.tolist())
            columns += [(name, name if _width(array) == 1 else f"{name}.{n}", cells) for n, cells in numbered]
    for name, _, cells in columns:
        if len(cells) != len(columns[0][2]):
            cause = f"{name!r} has {counted(len(cells), 'row')}, but {columns[0][0]!r} has {len(columns[0][2])}"
            raise Error(f"the outputs are not one table: {cause}; write .json or .npz, or choose some with --tensor")
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(guarded(title) for _, title, _ in columns)
    writer.writerows(map(guarded, row) for row in zip(*(cells for _, _, cells in columns), strict=True))
    return text.getvalue()


def _width(array: np.ndarray) -> int:
    return math.prod(array.shape[1:])
