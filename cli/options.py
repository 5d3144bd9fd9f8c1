"""The options that several commands share. Like every command's file, it imports nothing heavy until it is used."""

from __future__ import annotations

import csv
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import click

from ..runtime.errors import Error
from ..runtime.precision import Precision

Shapes = dict[str, list[int | str | None]]
Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def examples(*lines: str) -> str:
    """For the end of a command's help."""
    return "\b\nExamples:\n" + "\n".join(f"  tensorkiln {line}" for line in lines)


def _parse_dims(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, range]:
    sizes = {}
    for text in texts:
        from ..compiler.ir.dims import MAX_EXTENT

        match = re.fullmatch(r"(.+)=([0-9]{1,18})(?:\.\.([0-9]{1,18}))?", text, re.DOTALL)
        if not match:
            raise Error(f"--dim takes NAME=SIZE or NAME=LOW..HIGH, as in batch=1 or batch=1..32, not {text!r}")
        name, low, high = match[1], int(match[2]), int(match[3] or match[2])
        if not low <= high <= MAX_EXTENT:
            raise Error(f"--dim {text} must go from a low size to a high one of at most {MAX_EXTENT}")
        if name in sizes:
            raise Error(f"--dim gives {name!r} twice")
        sizes[name] = range(low, high + 1)
    return sizes


def _parse_pins(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    sizes = _parse_dims(context, parameter, texts)
    if bounded := [name for name, span in sizes.items() if len(span) > 1]:
        raise Error(f"only `compile` takes a range for --dim; give {bounded[0]!r} one size")
    return {name: span.start for name, span in sizes.items()}


def _parse_shapes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Shapes:
    shapes: Shapes = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        axes = listed.split(",") if listed else []
        if not name or not all(re.fullmatch(r"[0-9]{1,18}|[^\W\d]\w*|\?", axis) for axis in axes):
            raise Error(f"--shape takes NAME=AXIS,AXIS with sizes, names or ?, as in x=batch,3,224,224, not {text!r}")
        shapes[name] = [int(axis) if axis.isdigit() else None if axis == "?" else axis for axis in axes]
    return shapes


def byte_count(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    """K and M are powers of 1024, as in a data sheet and a linker script."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,15}) ?(?:([KM])(?:i?B)?|B?)", text, re.IGNORECASE)):
        raise Error(f"{parameter.opts[0]} takes a number of bytes, as in 65536, 64K or 1M, not {text!r}")
    unit = {"": 1, "K": 1 << 10, "M": 1 << 20}[(match[2] or "").upper()]
    return int(match[1]) * unit


def _fetch(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    if path is None or not path.startswith("hf://"):
        return path
    from ..integrations.hub import fetch

    return fetch(path)


def named_file(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    """For what cannot share standard output with the command's report."""
    if path == "-":
        raise Error(f"{parameter.opts[0]} cannot write to standard output; give it a name, or ./- for that very one")
    return path


def finite(context: click.Context, parameter: click.Parameter, number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise click.BadParameter(f"{number} is not a finite number.")
    return number


def model(metavar: str, name: str = "path", required: bool = True) -> Decorator:
    """A path; hf://owner/repo/file.onnx becomes one."""
    return click.argument(name, metavar=metavar, required=required, callback=_fetch)


_dims = functools.partial(click.option, "--dim", "dims", multiple=True, metavar="NAME=SIZE")
dims = _dims(callback=_parse_pins, help="Pin a named dim of the inputs.")
dims_or_ranges = _dims(callback=_parse_dims, help="Pin a named dim, or bound it: batch=1..32.")
shapes = click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1,n,?", callback=_parse_shapes, help="Replace an input's shape."
)
tensors = click.option(
    "--tensor",
    "tensors",
    multiple=True,
    metavar="NAME",
    callback=lambda context, parameter, names: list(names) or None,
    help="Make this tensor an output, in place of the model's own. Repeat it for several.",
)
precision = click.option(
    "--precision",
    type=click.Choice([choice.value for choice in Precision]),
    help="How much accuracy products may trade for speed; by default highest, which is float32.",
)
threads = click.option("--threads", type=int, metavar="N", help="How many to run on; by default one for each core.")
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")

_TEXT_OPTIONS = (
    click.option("--columns", metavar="A,B,C..F", help="The columns of a table to feed, in this order."),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a table leaves it in doubt."
    ),
    click.option("--encoding", metavar="NAME", help="A text file's encoding, where it is not Unicode: cp1252, say."),
)


def inputs_as(help: str) -> Decorator:
    """--input and three more options, which reach the command as one `Inputs`."""
    return functools.partial(_with_inputs, help)


def _with_inputs(help: str, command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_inputs(
        files: tuple[str, ...], columns: str | None, decimal: str | None, encoding: str | None, **rest: Any
    ) -> None:
        from .inputs import Inputs

        if columns is not None and not files:
            raise Error("--columns chooses among the columns of an --input file, so it needs one")
        names = next(csv.reader([" ".join((columns or "").splitlines())], skipinitialspace=True), [])
        command(inputs=Inputs(files, tuple(names), decimal, encoding), **rest)

    files = click.option("--input", "files", multiple=True, metavar="[NAME=]FILE", help=help)
    return functools.reduce(lambda inner, option: option(inner), reversed((files, *_TEXT_OPTIONS)), with_inputs)


inputs = inputs_as("An .npz, .npy, .pb, JSON or CSV file; repeat it for several. By default the inputs are seeded.")
