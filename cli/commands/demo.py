from __future__ import annotations

import time

import click

from ...tools.clock import time_calls
from .. import options
from ..terminal import progress, show_json
from ..units import duration


@click.command("demo", epilog=options.examples("demo", "demo -o model.onnx"))
@click.option(
    "-o",
    "--output",
    metavar="FILE.onnx",
    callback=options.named_file,
    help="Also save the model, to try the other commands on.",
)
@options.threads
@options.as_json
def command(output: str | None, threads: int | None, as_json: bool) -> None:
    """Compile, run and time a small built-in image classifier."""
    from statistics import median

    from ...api.compilation import Compilation
    from ...api.seeded import seeded_feeds
    from ...runtime.files import replacing
    from ...targets.registry import host_target
    from ...tools.demo import classifier
    from ..models import show_outputs

    source = classifier()
    if output is not None:
        with replacing(output) as file:
            file.write(source.SerializeToString())
    with progress("Compiling"):
        start = time.perf_counter()
        compilation = Compilation(source, host_target())
        model, compiling = compilation.model(threads), time.perf_counter() - start
    nodes, kernels = len(source.graph.node), len(compilation.program.launches)
    feeds = seeded_feeds(compilation.signature.inputs, {})
    outputs, times = model.run(feeds), time_calls(lambda: model.run(feeds), 0.5)
    if as_json:
        counts = {"nodes": nodes, "kernels": kernels}
        show_json(counts | {"compile_seconds": compiling, "seconds": median(times), "outputs": outputs})
        return
    click.echo(
        f"Compiled a classifier with seeded weights in {duration(compiling)}: "
        f"{nodes} operators became {kernels} kernels."
    )
    show_outputs(outputs)
    click.echo(f"One run takes {duration(median(times))} (the median of {len(times)}).")
