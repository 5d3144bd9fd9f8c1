from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click

from .. import options
from ..state import State, last_option, remark_on_state, state_option
from ..terminal import remark
from ..units import duration

if TYPE_CHECKING:
    from ..inputs import Inputs


@click.command(
    "run",
    epilog=options.examples(
        "run model.onnx",
        "run model.kiln --input inputs.npz -o outputs.npz",
        "run fraud.onnx --input payments.csv -o scores.csv",
        "run model.onnx --input ids=ids.npy --input mask=mask.npy --json",
    ),
)
@options.model("MODEL")
@options.inputs
@click.option(
    "-o", "--output", metavar="FILE", help="Write the outputs here, as .npz, .npy, .json or .csv; - prints JSON."
)
@options.dims
@options.shapes
@options.tensors
@options.precision
@state_option
@last_option
@options.threads
@options.as_json
def command(
    path: str,
    inputs: Inputs,
    output: str | None,
    dims: dict[str, int],
    shapes: options.Shapes,
    tensors: list[str] | None,
    precision: str | None,
    state: State,
    last: dict[str, int] | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Run a .onnx or a .kiln once, and show its outputs."""
    from ...tools.steps import first_step
    from ..files.writing import to_json, write_values
    from ..models import open_model, require_other, show_outputs

    if output == "-":
        output = None
        as_json = True
    require_other(output, [path, *inputs.files], "-o")
    model = open_model(path, dims, shapes, threads, tensors, precision, state, last)
    remark_on_state(model.state)
    feeds = inputs.feeds(path, model._signature.inputs, dims)
    inputs.remark_on_categories(model, feeds)
    start = time.perf_counter()
    outputs = first_step(model)(feeds)
    elapsed = time.perf_counter() - start
    if output is not None:
        write_values(output, outputs)
    if as_json:
        click.echo(to_json(outputs))
    else:
        show_outputs(outputs)
    remark(f"The first run took {duration(elapsed)}.")
