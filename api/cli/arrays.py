"""A command's inputs and outputs: read from a file or made up, and written or summarised."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import click
import numpy as np

from ...runtime.abi import Kind
from ...runtime.errors import Error, FileError
from ...runtime.files import replacing
from ...runtime.signature import Port, Signature, printable

# What an open dim is when nothing says: the first axis is most often a batch, and the others lengths.
_FIRST_EXTENT, _OTHER_EXTENT = 1, 64
_SHOWN_ELEMENTS = 6


def feeds_for(signature: Signature, path: str | None, dims: Mapping[str, int]) -> dict[str, Any]:
    if path is not None:
        return read_arrays(path)
    rng, sizes = np.random.default_rng(0), dict(dims)
    feeds = {port.name: _made_up(port, sizes, rng) for port in signature.inputs}
    if feeds:
        listed = ", ".join(f"{printable(name)} {_outline(value)}" for name, value in feeds.items())
        click.echo(f"No --input given, so using seeded random inputs: {listed}", err=True)
    return feeds


def _made_up(port: Port, sizes: dict[str, int], rng: np.random.Generator) -> Any:
    def extent(axis: int, declared: int | str) -> int:
        usual = _OTHER_EXTENT if axis else _FIRST_EXTENT
        return (
            declared if isinstance(declared, int) else usual if declared == "?" else sizes.setdefault(declared, usual)
        )

    if port.kind is Kind.MAP:
        return {}
    shape = [extent(axis, declared) for axis, declared in enumerate(port.dims or ())]
    try:
        # Integers are often indices, and 0 and 1 are valid in almost any table.
        is_real = "float" in port.dtype.name
        numbers = np.asarray(rng.standard_normal(shape) if is_real else rng.integers(0, 2, shape))
    except (MemoryError, ValueError):
        raise Error(f"input {port.name!r} is too large to make up at the shape {shape}; pin smaller dims") from None
    array = (numbers.astype(str) if port.dtype == object else numbers).astype(port.dtype)
    return [array] if port.kind is Kind.SEQUENCE else array


def read_arrays(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise FileError(f"cannot read {path!r}: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise FileError(
            f"{path!r} is not an .npz of plain arrays; write it with numpy.savez(path, name=array)"
        ) from None


def write_arrays(path: str, outputs: Mapping[str, Any]) -> None:
    """Not through `numpy.savez`, whose own keywords a model may use as names."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in _flattened(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array), allow_pickle=False)


def _portable(array: np.ndarray) -> np.ndarray:
    """An .npy holds neither objects nor the types of ml_dtypes, so those become types that hold them exactly."""
    if array.dtype == object:
        return array.astype(str)
    is_foreign = array.dtype.type.__module__ != "numpy"
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32) if is_foreign else array


def _flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """A sequence's items are NAME.0, NAME.1 and so on. Maps are NAME.keys, and NAME.values with a row for each."""
    for name, value in outputs.items():
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            rows = [value] if isinstance(value, dict) else value
            yield f"{name}.keys", np.array([*rows[0]])
            yield f"{name}.values", np.array([[*row.values()] for row in rows])
        elif isinstance(value, list):
            yield from _flattened({f"{name}.{position}": item for position, item in enumerate(value)})
        elif value is not None:
            yield name, value


def _outline(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return f"{'string' if value.dtype.kind in 'OU' else value.dtype}{list(value.shape)}"


def show_arrays(outputs: Mapping[str, Any]) -> None:
    for name, array in _flattened(outputs):
        first = [f"{x:.5g}" if isinstance(x, float) else repr(x) for x in array.flat[:_SHOWN_ELEMENTS].tolist()]
        click.echo(f"{printable(name)}: {_outline(array)} {' '.join(first)}{' ...' * (array.size > len(first))}")
