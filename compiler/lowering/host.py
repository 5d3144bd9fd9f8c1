"""The host program: one function that checks the inputs, finds memory, and launches the kernels in order."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from ...runtime.abi import CallField, Service, ValueField
from ..ir import control
from ..ir.arithmetic import equal
from ..ir.dims import Dim, Symbol, dim
from ..ir.dtypes import FLOATS, DType
from ..ir.fused import Fused
from ..ir.graph import Node, Region, Value
from ..ir.integers import as_dim
from ..ir.primitives import Concat, Constant
from ..ir.random import stream_key
from ..ir.scalars import Expr, lift
from ..ir.state import StateOperation, StreamInputs
from ..ir.types import TensorType
from ..kernel import ir
from ..kernel.builder import KernelBuilder
from ..kernel.ir import CALL, THREADS, Kernel
from ..routines.tracing import Routine
from ..routines.updates import Overwrite
from .arena import Arena
from .device import Device
from .flow import lower_if, lower_loop
from .kernels import Instance, Kernels
from .liveness import deaths, escapes
from .memory import Place
from .outputs import give_output, is_written_in_place
from .overwriting import overwritable
from .records import Draft, Record, leave_on_failure
from .sequences import lower_box_operation
from .state import State, fed_ports
from .target import Target
from .weights import Weights

Sizes = Mapping[Dim, Dim | Expr]


@dataclass(frozen=True)
class Program:
    entry: Kernel
    weights: Weights
    arena: Arena

    @property
    def launches(self) -> list[Kernel]:
        return [s.kernel for s in ir.statements(self.entry.body) if isinstance(s, ir.Launch)]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(self.launches))


class Host:
    """Writes the program. `flow` and `sequences` write their primitives through it."""

    def __init__(
        self,
        graph: Region,
        target: Target,
        weights: Weights | None = None,
        device: Device | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        self.k = k = KernelBuilder("entry")
        self.target, self.weights = target, weights or Weights()
        self.device = device or Device()
        self.places: dict[Value, Place] = {}
        self._kernels = kernels or Kernels(target)
        self._results = graph.results
        self._positions = {value: position for position, value in reversed(list(enumerate(graph.results)))}
        # Of each part of a concat, along its axis.
        self._starts: dict[Value, Dim] = {}
        self._dying: list[Value] = []
        self._graph = graph
        inputs, self._outputs = (Record(k, k.parameter(name, DType.i64).address()) for name in ("inputs", "outputs"))
        self._weights = self.device.weights(k)
        self.let(THREADS.symbol, self.device.threads())
        tensors = [x for node in graph.walk() for x in node.inputs if isinstance(x.type, TensorType)]
        self.draft = Draft(k, max([2, *(x.rank for x in tensors)]))

        entry, *nodes = graph.nodes
        self._inputs(entry, inputs)
        self._state = State(self, entry.primitive) if isinstance(entry.primitive, StreamInputs) else None
        while isinstance(check := nodes[0].primitive, control.Check):
            k.require(check.condition, check.message)
            del nodes[0]
        self.memory = self.device.memory(k, [*entry.primitive.binds, THREADS.symbol])
        self._body = nodes[:-1]

    def write(self) -> Program:
        self._run(self._body, deaths(self._graph))
        self._give_outputs()
        self.memory.lay_out_arena()
        return Program(self.k.finish(), self.weights, self.memory.arena)

    def _give_outputs(self) -> None:
        for position, value in enumerate(self._results):
            if not is_written_in_place(value.type):
                give_output(self, value, self._outputs.following(position))

    def let(self, symbol: Symbol, value: Expr) -> None:
        self.k.emit(ir.Let(symbol, value))

    def place(self, value: Value) -> Place:
        if constant := value.made_by(Constant):
            return Place(self._weights + self.weights.offset(constant))
        return self.places[value]

    def region(self, region: Region) -> list[Place]:
        """Writes a nested region, and returns its results with a reference on each."""
        dying, outer = deaths(region), self._dying
        self._release(dying[None])
        self._run(region.nodes[:-1], dying)
        results = [Place(self.place(x).address, self.memory.retain(self.place(x))) for x in region.results]
        self._release(dying[region.nodes[-1]])
        self._dying = outer
        return results

    def take(self, value: Value) -> Expr:
        """A reference for the present node to give away: the value's own, if this is its last use."""
        place = self.place(value)
        if value not in self._dying or place.owner is None:
            return self.memory.retain(place)
        self._dying.remove(value)
        return place.owner

    def allocate(self, value: Value) -> Place:
        if value.made_by(Overwrite):
            overwritten = self.place(value.operands[0])
            return Place(overwritten.address, self.memory.retain(overwritten))
        if value not in self._positions or not is_written_in_place(value.type):
            kept = self._state.place_for(value) if self._state else None
            return kept or self._take_over(value) or self.memory.acquire(value.tensor, escapes(value))
        return Place(self._output(self._positions[value], value.tensor))

    def _take_over(self, result: Value) -> Place | None:
        """The slot of an operand that dies here, and that the kernel may overwrite."""
        if not self.device.overwrites_operands or escapes(result):
            return None
        for operand in overwritable(result):
            if operand in self._dying and operand in self.places and self.places[operand].slot:
                self._dying.remove(operand)
                return self.places[operand]
        return None

    def _output(self, position: int, type: TensorType) -> Expr:
        self.memory.require_sane(type.shape)
        record = self._outputs.following(position).address
        return self.memory.obtain(Service.OUTPUT, record, self.draft.describe(type), type.bytes)

    def stop_if_cancelled(self) -> None:
        with self.k.branch(~equal(self.k.request(Service.POLL), 0)):
            self.k.emit(ir.Return())

    def _inputs(self, node: Node, records: Record) -> None:
        assert isinstance(node.primitive, control.Inputs)
        symbols = iter(node.primitive.symbols)
        for position, (port, value) in enumerate(zip(fed_ports(node.primitive), node.outputs, strict=False)):
            record = records.following(position)
            for extent in record.require_port(port):
                self.let(next(symbols), extent)
            if DType.string in (port.dtype_code, port.key_code):
                record = record.with_handles()
            is_tensor = isinstance(value.type, TensorType)
            self.places[value] = Place(self.k.let(record[ValueField.DATA] if is_tensor else record.address))

    def _run(self, nodes: list[Node], dying: dict[Node | None, list[Value]]) -> None:
        for node in nodes:
            self._dying = dying[node]
            self.memory.work_for(node.origins)
            self._node(node)
            self._release(dying[node])

    def _release(self, values: list[Value]) -> None:
        for value in values:
            if value in self.places:
                self.memory.release(self.places[value])

    def _node(self, node: Node) -> None:
        match node.primitive:
            case Constant() | Concat():
                pass
            case control.Check(condition, message):
                self.k.require(condition, message)
            case control.Bind(symbols):
                self._bind(symbols, node.inputs[0])
            case control.Locate([symbol]):
                self.let(symbol, self.place(node.inputs[0]).address)
            case control.Draw([key], seed):
                counter = CALL[CallField.RANDOM_COUNTER]
                self.let(key, stream_key(CALL[CallField.RANDOM_SEED] if seed is None else lift(seed), counter))
                self.k.store(CALL, CallField.RANDOM_COUNTER, counter + 1)
            case Fused() as fused:
                self._fused(fused, node)
            case Routine():
                self.places |= {value: self.allocate(value) for value in node.outputs}
                self.launch(self._kernels.of(node), node.inputs, [self.places[value].address for value in node.outputs])
            case StateOperation() if self._state:
                self._state.lower(node)
            case control.If() as primitive:
                lower_if(self, primitive, node)
            case control.Loop() as primitive:
                lower_loop(self, primitive, node)
            case _:
                lower_box_operation(self, node)

    def _bind(self, symbols: tuple[Symbol, ...], value: Value) -> None:
        if not symbols:
            return
        is_float = value.dtype in FLOATS
        stored = DType[f"i{8 * value.dtype.bytes}"] if is_float else value.dtype
        address = self.device.readable(self.k, self.memory, self.place(value).address, value.tensor)
        elements = self.k.buffer_at(address, stored)
        for position, symbol in enumerate(symbols):
            element = elements[position]
            self.let(symbol, element.cast(DType.i64) if is_float else lift(as_dim(element)))

    def _fused(self, fused: Fused, node: Node) -> None:
        # Those that are never stored too, since indices are computed through them.
        self.memory.require_sane(*(step.type.shape for step in fused.steps))
        result, user = node.output, node.output.uses[0]
        whole, start = result, dim(0)
        if isinstance(user.primitive, Concat):
            whole, axis = user.output, user.primitive.axis
            if result not in self._starts:
                starts = itertools.accumulate((part.shape[axis] for part in user.inputs), initial=dim(0))
                self._starts |= zip(user.inputs, starts, strict=False)
            start = self._starts[result] * whole.strides[axis]
        if whole not in self.places:
            self.places[whole] = self.allocate(whole)
        address = self.places[whole].address
        if start != 0:
            address += start * result.dtype.bytes
        self.launch(self._kernels.of(node), node.inputs, [address])

    def launch(self, kernel: Kernel, operands: list[Value], further: list[Expr], sizes: Sizes | None = None) -> None:
        """The kernel's first buffers are the operands, then come those at `further`, and then its own.

        `sizes` has the values of those of its symbols that the program does not define.
        """
        kernel = self.device.launcher(kernel)
        if sizes:
            kernel = Instance(kernel, {symbol.symbol: lift(value) for symbol, value in sizes.items()})
        scratch = {x: self.memory.acquire(TensorType(x.dtype, (size,))) for x, size in kernel.scratch.items()}
        # An operand that is read only in packed form is not stored as it came.
        addresses = [
            self.place(value).address if buffer in kernel.free else lift(0)
            for value, buffer in zip(operands, kernel.buffers, strict=False)
        ] + further
        for buffer in kernel.buffers[len(addresses) :]:
            if buffer in scratch:
                addresses.append(scratch[buffer].address)
            else:
                number, packing = kernel.packed[buffer]
                constant = operands[number].made_by(Constant)
                assert constant
                addresses.append(self._weights + self.weights.offset(constant, packing))
        self._call(kernel, addresses)
        if kernel.may_fail:
            leave_on_failure(self.k)
        for place in scratch.values():
            self.memory.release(place)

    def _call(self, kernel: Kernel, addresses: list[Expr]) -> None:
        if isinstance(kernel, Instance):
            self.k.emit(ir.Launch(kernel.shared, tuple(addresses), kernel.arguments))
        else:
            self.k.emit(ir.Launch(kernel, tuple(addresses)))
