"""Opening the model that a command names, and showing what it gave."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import click

from ..runtime.errors import Error
from ..runtime.format import is_compiled
from ..runtime.model import Model, load
from ..runtime.signature import printable
from ..tools.values import flattened, outline
from .options import Shapes
from .state import State
from .terminal import progress

_SHOWN_ELEMENTS = 6


def sort_pair(path: str, other: str | None) -> tuple[str | None, str | None]:
    """The .onnx and the .kiln, given in either order."""
    paths = [path] if other is None else [path, other]
    by_kind = {is_compiled(path): path for path in paths}
    if len(by_kind) < len(paths):
        raise Error(f"two models must be a .kiln and the .onnx that it came from, not {path!r} and {other!r}")
    return by_kind.get(False), by_kind.get(True)


def refuse_for_kiln(path: str, options: Mapping[str, object]) -> None:
    if given := [flag for flag, value in options.items() if value]:
        raise Error(f"{path!r} is compiled already; give {given[0]} when compiling it")


def require_other(output: str | None, sources: Iterable[str], flag: str) -> None:
    """`sources` start with the model, and may be NAME=FILE."""
    if output is None or not os.path.isfile(output):
        return
    for number, source in enumerate(sources):
        path = source if os.path.exists(source) else source.partition("=")[2]
        if os.path.exists(path) and os.path.samefile(output, path):
            what = "an input" if number else "the model itself"
            raise Error(f"{output!r} is {what}; choose another file with {flag}")


def open_model(
    path: str,
    dims: Mapping[str, int],
    shapes: Shapes,
    threads: int | None,
    tensors: list[str] | None = None,
    precision: str | None = None,
    state: State = None,
    last: Mapping[str, int] | None = None,
) -> Model:
    """A .kiln as it is, without importing the compiler; anything else compiled for this CPU."""
    if is_compiled(path):
        refuse_for_kiln(
            path, {"--shape": shapes, "--tensor": tensors, "--precision": precision, "--state": state, "--last": last}
        )
        return load(path, threads=threads)
    with progress("Compiling"):
        from ..api.compiling import compile

        return compile(
            path,
            dims=dims,
            shapes=shapes,
            outputs=tensors,
            threads=threads,
            precision=precision or "highest",
            state=state,
            last=last,
        )


def show_outputs(outputs: Mapping[str, Any]) -> None:
    for name, array in flattened(outputs):
        first = [f"{x:.5g}" if isinstance(x, float) else repr(x) for x in array.flat[:_SHOWN_ELEMENTS].tolist()]
        click.echo(printable(f"{name}: {outline(array)} {' '.join(first)}{' ...' * (array.size > len(first))}"))
