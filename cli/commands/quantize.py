from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...runtime.errors import Error
from .. import options
from ..terminal import progress, remark, show_heading, show_json, show_table
from ..units import amount, duration

if TYPE_CHECKING:
    from ...runtime.signature import Port
    from ..inputs import Inputs

_MOST_SHOWN_FOR_A_REASON = 5


@click.command(
    "quantize",
    short_help="Make a model faster and smaller with int8 or int4.",
    epilog=options.examples(
        "quantize model.onnx --input samples.npz -o small.onnx",
        "quantize model.onnx --input samples/ --max-error 0.02 --target cortex-a76",
        "quantize decoder.onnx --weights int4",
    ),
)
@options.model("MODEL.onnx")
@click.option("-o", "--output", metavar="FILE", help="By default MODEL.int8.onnx or MODEL.int4.onnx here.")
@options.inputs_as("Samples in any form that `run` takes, stacked along the first axis; or a folder of such files.")
@click.option(
    "--max-error",
    type=click.FloatRange(0, min_open=True),
    callback=options.finite,
    metavar="X",
    help="The relative L2 error allowed in the worst float output; by default 0.05.",
)
@click.option(
    "--weights", type=click.Choice(["int8", "int4"]), help="Quantize only the weights, in blocks. Needs no samples."
)
@click.option("--target", default="host", metavar="T", help="What it is to be fast on; by default this CPU.")
@options.as_json
def command(
    path: str,
    output: str | None,
    inputs: Inputs,
    max_error: float | None,
    weights: str | None,
    target: str,
    as_json: bool,
) -> None:
    """Write a quantized copy of a model, in standard ONNX.

    By a few typical inputs, each layer becomes int8 or stays float, for the most speed within --max-error.
    """
    from ...tools.quantizing.network import Network
    from ...tools.quantizing.quantizer import Request
    from ...tools.quantizing.samples import input_ports
    from ...tools.quantizing.saving import files_of, save

    output = output or f"{Path(path).stem}.{weights or 'int8'}.onnx"
    if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
        raise Error(f"-o must name a file in a folder that exists, not {output!r}")
    with progress("Reading the model") as say:
        network = Network.read(path)
        _require_others([output, f"{output}.data"], path, inputs)
        samples = _samples(inputs, path, input_ports(network.model.graph)) if inputs.files else None
        result = Request(samples, max_error, weights, target).run(network, say, is_reported=True)
        say("Writing")
        save(result.network, output)
    report = {"files": files_of(result.network, output), **result.report()}
    if as_json:
        show_json(report)
    else:
        _show(report)
        remark(f"Wrote {' and '.join(map(repr, report['files']))}.")


def _samples(inputs: Inputs, path: str, ports: Sequence[Port]) -> Iterator[dict[str, Any]]:
    """One for each entry of a folder, and one for all the other files together."""
    from ..files.reading import read_values

    folders = [Path(file) for file in inputs.files if os.path.isdir(file) and not any(Path(file).glob("input_*.pb"))]
    if files := [file for file in inputs.files if Path(file) not in folders]:
        yield read_values(files, ports, inputs.hints(path))
    for entry in (entry for folder in folders for entry in sorted(folder.glob("[!.]*"))):
        yield read_values([str(entry)], ports, inputs.hints(path))


def _require_others(outputs: list[str], path: str, inputs: Inputs) -> None:
    from ...compiler.frontend.reading import locations_in
    from ...runtime.files import map_file
    from ..models import require_other

    weights = [str(Path(path).parent / os.fsdecode(location)) for location in locations_in(map_file(path).data)]
    for output in outputs:
        require_other(output, [path, *inputs.files, *weights], "-o")


def _show(report: dict[str, Any]) -> None:
    show_table(_summary(report), "<<")
    reasons: dict[str, list[str]] = {}
    for layer in report["float"]:
        reasons.setdefault(layer["reason"], []).append(layer["layer"])
    if reasons:
        show_heading("Layers that stay float")
    rows = []
    for reason, layers in reasons.items():
        rows += [(layer, reason) for layer in layers[:_MOST_SHOWN_FOR_A_REASON]]
        if hidden := layers[_MOST_SHOWN_FOR_A_REASON:]:
            rows.append((f"and {len(hidden)} more", reason))
    show_table(rows, "<<")


def _summary(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    modes = Counter(layer["mode"] for layer in report["quantized"]) + Counter({"float": len(report["float"])})
    yield "Layers", ", ".join(f"{count} {mode}" for mode, count in modes.items())
    size, seconds = report["bytes"], report["seconds"]
    yield "Size", f"{amount(size['before'], 'B')} -> {amount(size['after'], 'B')}"
    if seconds:
        ratio = seconds["before"] / seconds["after"]
        yield "Time", f"{duration(seconds['before'])} -> {duration(seconds['after'])} on this CPU, {ratio:.2f}x as fast"
    if report["error"] is None:
        yield "Error", "not measured; that takes at least 4 samples and a float output"
    else:
        worst = max(report["errors"], key=report["errors"].get)
        allowed = f", of {report['max_error']:g} allowed" if report["max_error"] else ""
        yield "Error", f"{report['error']:.2g} in {worst!r}{allowed}"
    for found in report["decisions"]:
        yield "Changed", f"{found['changed']} of {found['total']} in {found['output']!r} ({found['kind']})"
    if (samples := report["samples"])["calibration"]:
        yield "Samples", f"{samples['calibration']} to calibrate, {samples['kept']} kept back to judge by"
