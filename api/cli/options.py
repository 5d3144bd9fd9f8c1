"""The options that several commands share, and what they stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping

import click

from ...runtime.errors import Error
from ...runtime.files import map_file
from ...runtime.format import MAGIC
from ...runtime.model import Model, load

Shapes = dict[str, list[int | str | None]]


def _parse_dims(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    for text, (name, _, size) in zip(texts, pairs, strict=True):
        if not name or not (size.isascii() and size.isdigit()):
            raise Error(f"--dim takes NAME=SIZE, as in batch=1, not {text!r}")
    return {name: int(size) for name, _, size in pairs}


def _parse_shapes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Shapes:
    shapes: Shapes = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        axes = listed.split(",") if listed else []
        if not name or not all(re.fullmatch(r"[0-9]{1,18}|[^\W\d]\w*|\?", axis) for axis in axes):
            raise Error(f"--shape takes NAME=AXIS,AXIS with sizes, names or ?, as in x=batch,3,224,224, not {text!r}")
        shapes[name] = [int(axis) if axis.isdigit() else None if axis == "?" else axis for axis in axes]
    return shapes


shapes = click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1,n,?", callback=_parse_shapes, help="Replace an input's shape."
)
dims = click.option(
    "--dim", "dims", multiple=True, metavar="NAME=SIZE", callback=_parse_dims, help="Pin a named dim of the inputs."
)
threads = click.option("--threads", type=int, metavar="N", help="How many to run on; by default one for each CPU.")
inputs = click.option("--input", "inputs", metavar="FILE.npz", help="Arrays by input name; by default seeded ones.")


def is_compiled(path: str) -> bool:
    return path.endswith(".kiln") or map_file(path)[: len(MAGIC)].tobytes() == MAGIC


def open_model(path: str, dims: Mapping[str, int], shapes: Shapes, threads: int | None) -> Model:
    """A .kiln as it is, without importing the compiler; anything else compiled for this CPU."""
    if is_compiled(path):
        if shapes:
            raise Error(f"{path!r} is compiled already; give --shape when compiling it")
        return load(path, threads=threads)
    from ..compiling import compile

    return compile(path, dims=dims, shapes=shapes, threads=threads)
