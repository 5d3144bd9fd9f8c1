from __future__ import annotations

import time

import click

from ...clock import duration
from .. import options
from ..arrays import feeds_for, show_arrays, write_arrays


@click.command("run")
@click.argument("path", metavar="MODEL")
@options.inputs
@click.option("-o", "--output", metavar="FILE.npz", help="Write the outputs here.")
@options.dims
@options.shapes
@options.threads
def command(
    path: str, inputs: str | None, output: str | None, dims: dict[str, int], shapes: options.Shapes, threads: int | None
) -> None:
    """Run a .onnx or a .kiln once, and show its outputs."""
    model = options.open_model(path, dims, shapes, threads)
    feeds = feeds_for(model._signature, inputs, dims)
    start = time.perf_counter()
    outputs = model.run(feeds)
    elapsed = time.perf_counter() - start
    if output is not None:
        write_arrays(output, outputs)
    show_arrays(outputs)
    click.echo(f"The first run took {duration(elapsed)}.", err=True)
