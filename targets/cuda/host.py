"""The host program of a GPU model. It is the usual one, but every tensor's address is the GPU's."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ...compiler.ir.arithmetic import equal
from ...compiler.ir.dims import Dim
from ...compiler.ir.dtypes import DType
from ...compiler.ir.graph import Node, Region
from ...compiler.ir.primitives import Constant
from ...compiler.ir.scalars import Expr, lift
from ...compiler.ir.terms import Leaf
from ...compiler.ir.types import MapType, TensorType
from ...compiler.kernel import ir
from ...compiler.kernel.builder import KernelBuilder
from ...compiler.kernel.ir import CALL, THREADS, Kernel
from ...compiler.lowering.device import Device
from ...compiler.lowering.host import Program
from ...compiler.lowering.memory import Memory, Place
from ...compiler.lowering.records import Record
from ...compiler.routines.tracing import Routine
from ...runtime.abi import CallField, Service
from ...runtime.errors import ModelError
from .package import Operation, Package
from .stubs import device_arguments, stub_of


class _GpuMemory(Memory):
    """Tensors are on the GPU. The blocks that only describe them, as those of sequences do, are the host's."""

    _is_for_tensor = False

    def acquire(self, type: TensorType, escapes: bool = False) -> Place:
        self._is_for_tensor = True
        place = super().acquire(type, escapes)
        self._is_for_tensor = False
        if place.owner is None:
            return place
        return replace(place, address=self._k.let(self._k.buffer_at(place.owner, DType.i64)[0]))

    def obtain(self, service: Service, *arguments: Expr | Dim | int) -> Expr:
        if service in (Service.ARENA, Service.OUTPUT) or self._is_for_tensor:
            return super().obtain(Service.DEVICE, *device_arguments(Operation[service.name], *arguments))
        return super().obtain(service, *arguments)


class GpuDevice(Device):
    """Each kernel that is launched goes into the `package`."""

    overwrites_operands = False
    has_fast_threads = False

    def __init__(self, package: Package) -> None:
        self._stub_of = cache(partial(stub_of, package=package))

    def weights(self, k: KernelBuilder) -> Expr:
        return k.request(Service.DEVICE, *device_arguments(Operation.WEIGHTS))

    def threads(self) -> Expr:
        return lift(THREADS.high)

    def memory(self, k: KernelBuilder, known_on_entry: Iterable[Leaf]) -> Memory:
        return _GpuMemory(k, known_on_entry)

    def launcher(self, kernel: Kernel) -> Kernel:
        return self._stub_of(kernel)

    def readable(self, k: KernelBuilder, memory: Memory, address: Expr, type: TensorType) -> Expr:
        """The host waits for the GPU here."""
        copy = k.local("copy", type.dtype, int(type.size))
        memory.obtain(Service.DEVICE, *device_arguments(Operation.READ, copy.address(), address, type.bytes))
        return copy.address()

    def write(self, k: KernelBuilder, memory: Memory, address: Expr, source: Expr, size: Dim) -> None:
        memory.obtain(Service.DEVICE, *device_arguments(Operation.WRITE, address, source, size))

    def wait(self, k: KernelBuilder, memory: Memory) -> None:
        memory.obtain(Service.DEVICE, *device_arguments(Operation.READ))

    def clock(self, k: KernelBuilder) -> Expr:
        return k.request(Service.DEVICE, *device_arguments(Operation.CLOCK))

    def state(self, k: KernelBuilder, number: Dim, size: Dim) -> Expr:
        return k.request(Service.DEVICE, *device_arguments(Operation.STATE, number, size))


def refuse_host_work(graph: Region) -> None:
    def needs_host(node: Node) -> bool:
        values = (*node.inputs, *node.outputs)
        if any(DType.string in (x.dtype, x.type.key if isinstance(x.type, MapType) else None) for x in values):
            return True
        body = node.primitive.kernel.body if isinstance(node.primitive, Routine) else []
        return any(isinstance(s, ir.Request) or CALL in s.mentions() for s in ir.statements(body))

    if nodes := [node for node in graph.walk() if needs_host(node)]:
        origins = list(dict.fromkeys(origin for node in nodes for origin in node.origins)) or ["its inputs or outputs"]
        raise ModelError(
            f"the model cannot be compiled for CUDA, since a GPU does not work on strings: {', '.join(origins[:8])}"
            f"{', ...' * (len(origins) > 8)}; compile it for 'host'"
        )


def with_package(program: Program, package: Package, inputs: int) -> Program:
    """Stores the package after the weights, and runs the program between a beginning and an end on the GPU."""
    weights, k = program.weights, KernelBuilder("entry")
    offset = weights.offset(Constant(np.frombuffer(package.encode(weights.size), np.uint8)))
    given, wanted = (k.parameter(name, DType.i64).address() for name in ("inputs", "outputs"))
    values = k.request(
        Service.DEVICE, *device_arguments(Operation.BEGIN, CALL[CallField.WEIGHTS] + offset, given, wanted)
    )
    with k.branch(~equal(values, 0)):
        k.emit(ir.Launch(program.entry, (values, Record(k, values).following(inputs).address)))
    k.request(Service.DEVICE, *device_arguments(Operation.END, wanted))
    return Program(k.finish(), weights, program.arena)
