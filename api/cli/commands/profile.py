from __future__ import annotations

import json

import click

from ....runtime.errors import Error
from ....runtime.files import replacing
from ....runtime.model import thread_count
from ....runtime.signature import printable
from ...clock import duration
from ...compiling import Compilation, host_target
from ...limits import measure_limits
from ...profiling import KernelTime, profile
from .. import options
from ..arrays import feeds_for


@click.command("profile")
@click.argument("path", metavar="MODEL.onnx")
@options.inputs
@options.dims
@options.shapes
@options.threads
@click.option("--trace", metavar="FILE.json", help="Also write a trace for Perfetto or chrome://tracing.")
def command(
    path: str, inputs: str | None, dims: dict[str, int], shapes: options.Shapes, threads: int | None, trace: str | None
) -> None:
    """Show where a run's time goes, the slowest kernel first."""
    if options.is_compiled(path):
        raise Error(f"{path!r} is compiled already, without clocks; profile the .onnx that it came from")
    thread_count(threads)
    compilation = Compilation(path, host_target(), dims, shapes=shapes)
    kernels = profile(compilation, feeds_for(compilation.signature, inputs, dims), threads)
    if trace is not None:
        with replacing(trace) as file:
            file.write(json.dumps({"traceEvents": list(map(_event, kernels))}).encode())

    limits, total = measure_limits(threads), sum(kernel.seconds for kernel in kernels)
    click.echo(f"{'time':>9} {'share':>6} {'GFLOP/s':>8} {'GB/s':>6} {'limit':>6}  {'kernel':9}  ONNX nodes")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds):
        seconds = max(kernel.seconds, 1e-9)
        attained = limits.least_seconds(kernel.operations, kernel.bytes) / seconds
        click.echo(
            f"{duration(seconds):>9} {seconds / (total or seconds):6.1%} {kernel.operations / seconds / 1e9:8.1f} "
            f"{kernel.bytes / seconds / 1e9:6.1f} {attained:6.0%}  {kernel.kind:9}  {_nodes(kernel)}"
        )
    speed = sum(kernel.operations for kernel in kernels) / (total or 1)
    click.echo(
        f"{len(kernels)} kernels take {duration(total)}, at {speed / 1e9:.0f} GFLOP/s. This machine's limits are "
        f"{limits.operations / 1e9:.0f} GFLOP/s in float32, and {limits.bytes / 1e9:.0f} GB/s from memory.\n"
        "A kernel can pass 100% where its data is in cache, or where it multiplies integers or uses Winograd."
    )


def _nodes(kernel: KernelTime) -> str:
    return printable(", ".join(origin.replace(" node ", " ", 1) for origin in kernel.origins))


def _event(kernel: KernelTime) -> dict[str, object]:
    facts = {
        "nodes": kernel.origins,
        "launches": kernel.launches,
        "operations": kernel.operations,
        "bytes": kernel.bytes,
    }
    return {
        "name": kernel.kind,
        "ph": "X",
        "pid": 0,
        "tid": 0,
        "ts": kernel.start * 1e6,
        "dur": kernel.seconds * 1e6,
        "args": facts,
    }
