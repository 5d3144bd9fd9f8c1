"""Where a model's time goes, kernel by kernel."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..api.compilation import Compilation, assemble
from ..api.summary import kind_of
from ..compiler.ir.graph import Node
from ..compiler.lowering.timing import Reading, TimingHost, table_type, timed_nodes
from ..runtime.abi import Kind
from ..runtime.signature import Port
from .steps import first_step

_LEAST_RUNS, _MOST_RUNS = 5, 1000


@dataclass(frozen=True)
class KernelTime:
    """Medians over the runs. `start` counts from the first kernel's, and a kernel in a loop has all its launches."""

    number: int
    kind: str
    origins: tuple[str, ...]
    start: float
    seconds: float
    launches: int
    operations: int
    bytes: int


def origins_of(node: Node) -> tuple[str, ...]:
    """A kernel that the compiler added, as one that widens weights, goes by the nearest nodes that it serves."""
    nearest = [node]
    while nearest and not any(x.origins for x in nearest):
        nearest = list(dict.fromkeys(user for x in nearest for value in x.outputs for user in value.uses))
    if not nearest:  # It gives an output of the model.
        nearest = [value.node for value in node.inputs if value.node]
    return tuple(dict.fromkeys(origin for x in nearest for origin in x.origins))


def totals_by_kind(kernels: Sequence[KernelTime]) -> dict[str, dict[str, float]]:
    """The slowest kind first."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for x in kernels:
        totals[x.kind].update({"kernels": 1, "seconds": x.seconds, "operations": x.operations, "bytes": x.bytes})
    return {kind: dict(total) for kind, total in sorted(totals.items(), key=lambda pair: -pair[1]["seconds"])}


def profile(
    compilation: Compilation, feeds: Mapping[str, Any], threads: int | None, seconds: float = 1.0
) -> list[KernelTime]:
    """The kernels that ran, in the graph's order."""
    graph, signature, type = compilation.graph, compilation.signature, table_type(compilation.graph)
    program = compilation.target.program(graph, writer=TimingHost)
    name = "".join(port.name for port in signature.outputs) + " times"  # Longer than any output's name.
    table = Port(name, Kind.TENSOR, type.dtype, tuple(map(int, type.shape)))
    signature = replace(signature, outputs=(*signature.outputs, table))
    metadata = compilation._imported.metadata | {"state": compilation.state}
    run = first_step(assemble(program, compilation.target, signature, metadata, threads))

    run(feeds)
    runs: list[np.ndarray] = []
    end = time.perf_counter() + seconds
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
        runs.append(run(feeds)[name])
        starts = runs[-1][:, Reading.START]
        starts -= min(starts[starts > 0], default=0)
    medians = enumerate(zip(timed_nodes(graph), np.median(runs, 0).tolist(), strict=True))
    return [
        KernelTime(number, kind_of(node), origins_of(node), start / 1e9, nanoseconds / 1e9, *map(int, counts))
        for number, (node, (start, nanoseconds, *counts)) in medians
        if counts[0]
    ]
