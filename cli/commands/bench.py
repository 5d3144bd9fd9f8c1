from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click

from .. import options
from ..terminal import printable, progress, show_json, show_table
from ..units import amount, duration

if TYPE_CHECKING:
    from ..inputs import Inputs

_RUNS_FOR_P99 = 100


@click.command(
    "bench",
    short_help="Measure latency, throughput and memory, beside ONNX Runtime.",
    epilog=options.examples(
        "bench model.onnx",
        "bench model.onnx --dim batch=32 --threads 1",
        "bench model.kiln model.onnx --input inputs.npz --json",
    ),
)
@options.model("MODEL")
@options.model("[ITS.onnx]", "other", required=False)
@options.inputs
@options.dims
@options.shapes
@options.threads
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    callback=options.finite,
    default=2.0,
    metavar="S",
    help="How long to time each engine; by default 2.",
)
@options.as_json
def command(
    path: str,
    other: str | None,
    inputs: Inputs,
    dims: dict[str, int],
    shapes: options.Shapes,
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure latency, throughput and memory; beside ONNX Runtime, if it is installed and there is an .onnx."""
    from tempfile import TemporaryDirectory

    from ...tools.benchmarking import OURS, THEIRS, benchmark
    from ...tools.peers import as_taken, has_onnxruntime
    from ...tools.values import outline
    from ..models import open_model, sort_pair

    onnx, kiln = sort_pair(path, other)
    model = open_model(kiln or path, dims, shapes, threads)
    feeds = as_taken(inputs.feeds(kiln or path, model._signature.inputs, dims), model)
    with TemporaryDirectory() as folder, progress("Timing", is_animated=False) as say:
        if kiln is None:
            model.save(kiln := os.path.join(folder, "model.kiln"))
        paths = {OURS: kiln, THEIRS: onnx} if onnx and has_onnxruntime() else {OURS: kiln}
        engines = benchmark(paths, feeds, threads, seconds, lambda done: say(f"Timing: {done:.0%}"))

    timed = {name: result for name, result in engines.items() if "error" not in result}
    speedup = timed[THEIRS]["seconds"]["p50"] / timed[OURS]["seconds"]["p50"] if THEIRS in timed else None
    if as_json:
        given = {name: outline(value) for name, value in feeds.items()}
        show_json({"inputs": given, "threads": threads, "engines": engines, "speedup": speedup})
        return
    header = ["", "p50", "p90", "p99", "runs/s", "memory", "load", "first run", "runs"]
    show_table([header, *(_row(name, result) for name, result in timed.items())], "<" + ">" * 8, has_header=True)
    if speedup:
        click.echo(f"At the median, Tensorkiln is {speedup:.2f} times as fast as {THEIRS} {timed[THEIRS]['version']}.")
    elif THEIRS in engines:
        click.echo(printable(f"{THEIRS} cannot run it: {engines[THEIRS]['error']}"))
    else:
        click.echo(f"To time {THEIRS} beside it, {'install onnxruntime' if onnx else 'give its .onnx too'}.")
    if min(result["runs"] for result in timed.values()) < _RUNS_FOR_P99:
        click.echo(f"With under {_RUNS_FOR_P99} runs, p99 is only the slowest of them; raise --seconds.")


def _row(name: str, result: dict[str, Any]) -> list[str]:
    return [
        name,
        *(duration(result["seconds"][mark]) for mark in ("p50", "p90", "p99")),
        amount(result["runs_per_second"], ""),
        amount(result["memory_bytes"], "B"),
        *(duration(result[key]) for key in ("load_seconds", "first_run_seconds")),
        str(result["runs"]),
    ]
