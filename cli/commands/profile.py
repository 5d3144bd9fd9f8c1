from __future__ import annotations

import json
from typing import TYPE_CHECKING

import click

from ...runtime.errors import Error
from .. import options
from ..state import State, last_option, remark_on_state, state_option
from ..terminal import progress, show_heading, show_json, show_table
from ..units import duration

if TYPE_CHECKING:
    from ...tools.limits import Limits
    from ...tools.profiling import KernelTime
    from ..inputs import Inputs


@click.command(
    "profile",
    epilog=options.examples(
        "profile model.onnx --dim batch=8", "profile model.onnx --input inputs.npz --trace trace.json"
    ),
)
@options.model("MODEL.onnx")
@options.inputs
@click.option("--target", metavar="T", default="host", help="See `tensorkiln targets`; by default this CPU.")
@options.dims
@options.shapes
@options.precision
@state_option
@last_option
@options.threads
@click.option(
    "--trace",
    metavar="FILE.json",
    callback=options.named_file,
    help="Also write a trace for Perfetto or chrome://tracing.",
)
@options.as_json
def command(
    path: str,
    inputs: Inputs,
    target: str,
    dims: dict[str, int],
    shapes: options.Shapes,
    precision: str | None,
    state: State,
    last: dict[str, int] | None,
    threads: int | None,
    trace: str | None,
    as_json: bool,
) -> None:
    """Show where a run's time goes, the slowest kernel first."""
    from ...api.compilation import Compilation
    from ...runtime.files import replacing
    from ...runtime.format import is_compiled
    from ...runtime.model import thread_count
    from ...targets.cuda.gpus import is_cuda
    from ...targets.registry import find_targets
    from ...tools.limits import measure_limits
    from ...tools.profiling import profile, totals_by_kind
    from ..models import require_other

    if is_compiled(path):
        raise Error(f"{path!r} is compiled already, without clocks; profile the .onnx that it came from")
    thread_count(threads)
    require_other(trace, [path, *inputs.files], "--trace")
    (chosen,) = find_targets(target, precision=precision or "highest")
    if not chosen.runs_here:
        raise Error(f"{chosen.name} does not run on this CPU, so it cannot be profiled here")
    with progress("Compiling"):
        compilation = Compilation(path, chosen, dims, shapes=shapes, state=state, last=last)
    remark_on_state(compilation.state)
    feeds = inputs.feeds(path, compilation.signature.inputs, dims)
    with progress("Timing the kernels", is_animated=False) as say:
        kernels = profile(compilation, feeds, threads)
        say("Measuring this machine's limits")
        limits = None if is_cuda(chosen.name) else measure_limits(threads)
    if trace is not None:
        with replacing(trace) as file:
            file.write(json.dumps({"traceEvents": list(map(_event, kernels))}).encode())

    kernels.sort(key=lambda kernel: -kernel.seconds)
    if as_json:
        rows = [{"kind": kernel.kind, "seconds": kernel.seconds, **_facts(kernel)} for kernel in kernels]
        show_json({"kernels": rows, "kinds": totals_by_kind(kernels), "limits_per_second": limits and vars(limits)})
    else:
        _show(kernels, totals_by_kind(kernels), limits)


def _show(kernels: list[KernelTime], kinds: dict[str, dict[str, float]], limits: Limits | None) -> None:
    """A GPU's limits are not measured."""
    total = sum(kernel.seconds for kernel in kernels)

    def figures(seconds: float, operations: float, size: float) -> list[str]:
        seconds = max(seconds, 1e-9)
        speeds = (f"{amount / seconds / 1e9:.1f}" for amount in (operations, size))
        attained = f"{limits.least_seconds(operations, size) / seconds:.0%}" if limits else ""
        return [duration(seconds), f"{seconds / (total or seconds):.1%}", *speeds, attained]

    def row(kernel: KernelTime) -> list[str]:
        nodes = ", ".join(origin.replace(" node ", " ", 1) for origin in kernel.origins)
        return [*figures(kernel.seconds, kernel.operations, kernel.bytes), kernel.kind, nodes]

    header = ["time", "share", "GFLOP/s", "GB/s", "limit" if limits else ""]
    show_table([[*header, "kernel", "ONNX nodes"], *map(row, kernels)], ">>>>><<", has_header=True)
    if len(kinds) < len(kernels):
        show_heading("By kind")
        rows = (
            [*figures(x["seconds"], x["operations"], x["bytes"]), kind, str(x["kernels"])] for kind, x in kinds.items()
        )
        show_table([[*header, "kind", "kernels"], *rows], ">>>>><>", has_header=True)
    speed = sum(kernel.operations for kernel in kernels) / (total or 1)
    summary = f"{len(kernels)} kernels take {duration(total)}, at {speed / 1e9:.0f} GFLOP/s."
    if limits:
        summary += (
            f" This machine's limits are {limits.operations / 1e9:.0f} GFLOP/s in float32, and "
            f"{limits.bytes / 1e9:.0f} GB/s from memory.\n"
            "A kernel can pass 100% where its data is in cache, or where it multiplies integers or uses Winograd."
        )
    click.echo(summary)


def _facts(kernel: KernelTime) -> dict[str, object]:
    return {
        "nodes": kernel.origins,
        "launches": kernel.launches,
        "operations": kernel.operations,
        "bytes": kernel.bytes,
    }


def _event(kernel: KernelTime) -> dict[str, object]:
    times = {"ts": kernel.start * 1e6, "dur": kernel.seconds * 1e6}
    return {"name": kernel.kind, "ph": "X", "pid": 0, "tid": 0, **times, "args": _facts(kernel)}
