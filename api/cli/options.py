"""The options that several commands share, and what they stand for."""

from __future__ import annotations

from collections.abc import Mapping

import click

from ...runtime.errors import Error
from ...runtime.files import map_file
from ...runtime.format import MAGIC
from ...runtime.model import Model, load


def _parse_dims(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    for text, (name, _, size) in zip(texts, pairs, strict=True):
        if not name or not (size.isascii() and size.isdigit()):
            raise Error(f"--dim takes NAME=SIZE, as in batch=1, not {text!r}")
    return {name: int(size) for name, _, size in pairs}


dims = click.option(
    "--dim", "dims", multiple=True, metavar="NAME=SIZE", callback=_parse_dims, help="Pin a named dim of the inputs."
)
threads = click.option("--threads", type=int, metavar="N", help="How many to run on; by default one for each CPU.")
inputs = click.option("--input", "inputs", metavar="FILE.npz", help="Arrays by input name; by default seeded ones.")


def is_compiled(path: str) -> bool:
    return path.endswith(".kiln") or map_file(path)[: len(MAGIC)].tobytes() == MAGIC


def open_model(path: str, dims: Mapping[str, int], threads: int | None) -> Model:
    """A .kiln as it is, without importing the compiler; anything else compiled for this CPU."""
    if is_compiled(path):
        return load(path, threads=threads)
    from ..compiling import compile

    return compile(path, dims=dims, threads=threads)
