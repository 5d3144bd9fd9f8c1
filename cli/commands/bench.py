from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import click

from ...runtime.precision import Precision
from ...tools.wording import counted
from .. import options
from ..terminal import printable, progress, show_json, show_table
from ..units import amount, duration

if TYPE_CHECKING:
    from ...runtime.model import Model
    from ..inputs import Inputs

_RUNS_FOR_P99 = 100


@click.command(
    "bench",
    short_help="Measure latency, throughput and memory, beside ONNX Runtime.",
    epilog=options.examples(
        "bench model.onnx",
        "bench model.onnx --dim batch=32 --threads 1",
        "bench model.onnx --input inputs.npz --precision high",
        "bench model.kiln model.onnx --input inputs.npz --json",
    ),
)
@options.model("MODEL")
@options.model("[ITS.onnx]", "other", required=False)
@options.inputs
@options.dims
@options.shapes
@options.precision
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
    precision: str | None,
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure latency, throughput and memory; beside ONNX Runtime, if it is installed and there is an .onnx.

    An .onnx is timed at every precision, each with its error on these inputs; or at the one given, beside float32.
    """
    from tempfile import TemporaryDirectory

    from ...tools.benchmarking import OURS, THEIRS, benchmark
    from ...tools.peers import as_taken, has_onnxruntime
    from ...tools.precisions import deviation, outputs_of
    from ...tools.values import outline
    from ..models import open_model, sort_pair

    onnx, kiln = sort_pair(path, other)
    model = open_model(kiln or path, dims, shapes, threads, precision=precision)
    feeds = as_taken(inputs.feeds(kiln or path, model._signature.inputs, dims), model)
    models, unused = ({OURS: model}, []) if kiln else _each_precision(path, model, dims, shapes, precision, threads)
    exact = next((outputs_of(x, feeds) for x in models.values() if len(models) > 1), None)
    errors = {name: deviation(outputs_of(x, feeds), exact) for name, x in models.items() if exact is not None}
    with TemporaryDirectory() as folder, progress("Timing", is_animated=False) as say:
        paths = {name: kiln or os.path.join(folder, f"{number}.kiln") for number, name in enumerate(models)}
        for name in () if kiln else models:
            models[name].save(paths[name])
        if onnx and has_onnxruntime():
            paths[THEIRS] = onnx
        engines = benchmark(paths, feeds, threads, seconds, lambda done: say(f"Timing: {done:.0%}"))
    for name, compiled in models.items():
        engines[name] |= {"precision": compiled._facts["precision"], **errors.get(name, {})}

    timed = {name: result for name, result in engines.items() if "error" not in result}
    speedup = timed[THEIRS]["seconds"]["p50"] / timed[OURS]["seconds"]["p50"] if THEIRS in timed else None
    if as_json:
        given = {name: outline(value) for name, value in feeds.items()}
        report = {"inputs": given, "threads": threads, "engines": engines, "speedup": speedup}
        show_json(report | {"unused_precisions": unused})
        return
    _show(timed, unused)
    if speedup:
        ours = f"Tensorkiln at precision {timed[OURS]['precision']}" if errors else "Tensorkiln"
        click.echo(f"At the median, {ours} is {speedup:.2f} times as fast as {THEIRS} {timed[THEIRS]['version']}.")
    elif THEIRS in engines:
        click.echo(printable(f"{THEIRS} cannot run it: {engines[THEIRS]['error']}"))
    else:
        click.echo(f"To time {THEIRS} beside it, {'install onnxruntime' if onnx else 'give its .onnx too'}.")
    if min(result["runs"] for result in timed.values()) < _RUNS_FOR_P99:
        click.echo(f"With under {_RUNS_FOR_P99} runs, p99 is only the slowest of them; raise --seconds.")


def _each_precision(
    path: str, model: Model, dims: dict[str, int], shapes: options.Shapes, asked: str | None, threads: int | None
) -> tuple[dict[str, Model], list[str]]:
    """The models to time by name, float32 first; and the precisions that give the same code as the one above."""
    from ...tools.benchmarking import OURS
    from ...tools.precisions import is_same_program
    from ..models import open_model

    models: dict[str, Model] = {}
    unused = []
    for precision in dict.fromkeys([Precision.HIGHEST, asked]) if asked else Precision:
        if precision == model._facts["precision"]:
            models[OURS] = model
            continue
        other = open_model(path, dims, shapes, threads, precision=precision)
        if models and is_same_program(other, list(models.values())[-1]):
            unused.append(str(precision))
        else:
            models[f"{OURS} {precision}"] = other
    return models, unused


def _show(timed: dict[str, dict[str, Any]], unused: list[str]) -> None:
    header = ["", "precision", "p50", "p90", "p99", "runs/s", "memory", "load", "first run", "runs"]
    has_errors = any("relative_error" in result for result in timed.values())
    rows = [[*header, "error" if has_errors else ""], *(_row(name, result) for name, result in timed.items())]
    show_table(rows, "<<" + ">" * 8 + "<", has_header=True)
    if has_errors:
        click.echo("The error is the largest relative L2 distance of an output from float32's, on these inputs.")
    if unused:
        click.echo(f"Precision {' or '.join(unused)} would change nothing more in this model on this CPU.")


def _row(name: str, result: dict[str, Any]) -> list[str]:
    precision = result.get("precision", "")
    return [
        name.removesuffix(f" {precision}"),
        precision,
        *(duration(result["seconds"][mark]) for mark in ("p50", "p90", "p99")),
        amount(result["runs_per_second"], ""),
        amount(result["memory_bytes"], "B"),
        *(duration(result[key]) for key in ("load_seconds", "first_run_seconds")),
        str(result["runs"]),
        _error(result) if "relative_error" in result else "",
    ]


def _error(result: dict[str, Any]) -> str:
    changed = result["changed_values"]
    if changed is None:
        return "the shapes differ"
    error = f"{result['relative_error']:.1e}" if result["relative_error"] else "0"
    return f"{error}, and {counted(changed, 'value')} changed" if changed else error
