"""Measures what this machine can do at most, with two kernels that do nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..api.compilation import assemble
from ..compiler.ir import builder
from ..compiler.ir import dims as d
from ..compiler.ir.arithmetic import fma
from ..compiler.ir.control import Inputs, Yield
from ..compiler.ir.dtypes import DType
from ..compiler.ir.graph import Region
from ..compiler.ir.types import TensorType
from ..compiler.kernel.builder import KernelBuilder
from ..compiler.kernel.ir import Buffer
from ..compiler.routines.tracing import routine
from ..runtime.abi import Kind
from ..runtime.signature import Port, Signature
from ..targets.cpu.gemm.formats import plain_schedule
from ..targets.registry import host_target
from .clock import time_calls

_ITEMS, _STEPS, _STREAMS = 256, 1 << 15, 4
# Far more than the caches that one process can expect to have.
_STREAMED_FLOATS = 1 << 26
_SECONDS = 0.3


@dataclass(frozen=True)
class Limits:
    """In each second: float32 operations, and bytes read from main memory."""

    operations: float
    bytes: float

    def least_seconds(self, operations: float, size: float) -> float:
        return max(operations / self.operations, size / self.bytes)


def measure_limits(threads: int | None) -> Limits:
    machine = host_target().machine
    schedule = plain_schedule(machine, DType.f32)
    lanes, chains = schedule.lanes, schedule.mr * schedule.vectors
    lane, share = d.lane(lanes), _STREAMED_FLOATS // _ITEMS // _STREAMS

    def multiply(k: KernelBuilder, data: Buffer, result: Buffer) -> None:
        with k.parallel(_ITEMS, _STEPS) as item:
            factor, sums = k.let(data[lane]), [k.variable(data[number + lane]) for number in range(chains)]
            with k.loop(0, _STEPS):
                for total in sums:
                    k.assign(total, fma(total.value, factor, factor))
            k.store(result, item * lanes + lane, sum((total.value for total in sums), factor))

    def stream(k: KernelBuilder, data: Buffer, result: Buffer) -> None:
        with k.parallel(_ITEMS, share) as item:
            total = k.variable(data[lane])
            with k.loop(0, share, lanes) as step:
                first, *others = (data[(item * _STREAMS + number) * share + step + lane] for number in range(_STREAMS))
                k.assign(total, total.value + sum(others, first))
            k.store(result, item * lanes + lane, total.value)

    arithmetic = _best_seconds(multiply, chains + lanes, lanes, threads)
    traffic = _best_seconds(stream, _STREAMED_FLOATS, lanes, threads)
    return Limits(2 * _ITEMS * _STEPS * chains * lanes / arithmetic, DType.f32.bytes * _STREAMED_FLOATS / traffic)


def _best_seconds(write: Callable[..., None], size: int, lanes: int, threads: int | None) -> float:
    ports = [Port(name, Kind.TENSOR, DType.f32, (extent,)) for name, extent in (("in", size), ("out", _ITEMS * lanes))]
    graph, target = Region(), host_target()
    with builder.at(builder.Cursor(graph.nodes)):
        data = builder.append(Inputs((), (ports[0],), (TensorType(DType.f32, (d.dim(size),)),))).output
        builder.append(Yield(), *routine(write, [data], [TensorType(DType.f32, (d.dim(_ITEMS * lanes),))]))
    model = assemble(target.program(graph), target, Signature((ports[0],), (ports[1],)), {}, threads)
    feeds = {"in": np.full(size, 0.5, np.float32)}
    return min(time_calls(lambda: model.run(feeds), _SECONDS))
