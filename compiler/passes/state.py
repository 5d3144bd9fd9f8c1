"""Turns inputs, and the outputs that feed them, into state that a stream keeps.

Each output is followed into the branches that make it. There it is the input with more positions, which are then
appended in place; or the input itself, which needs nothing; or anything else, which replaces the input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...runtime.errors import ModelError
from ...runtime.precision import Precision
from ...runtime.signature import Port, Signature
from ..ir import builder
from ..ir import dims as d
from ..ir import tensors as t
from ..ir.builder import append, check
from ..ir.control import Box, Check, If, Inputs
from ..ir.dims import Dim, Symbol
from ..ir.dtypes import DType
from ..ir.graph import Node, Region, Value, leaves_in
from ..ir.indexing import replaced
from ..ir.primitives import Concat, Slice
from ..ir.state import CAPACITY_STEP, Append, Close, Evict, Open, RaggedConcat, Replace, Slot, StatefulIf, StreamInputs
from ..ir.substitution import Substitution
from ..ir.terms import Leaf
from ..ir.types import TensorType
from .dead_code import remove_dead_code
from .rewriter import rewrite

_UNNAMED = "?"


@dataclass(frozen=True)
class _Growth:
    """`node` joins the past and `count` new positions along `axis`. The model may state the `total` too."""

    node: Node
    axis: int
    count: Dim
    total: Dim | None


@dataclass(eq=False)
class _Tensor:
    """One tensor of the state, and what becomes of it at the end of each region that decides that."""

    port: Port
    past: Value
    growths: dict[Region, _Growth]
    replacements: dict[Region, Value]
    is_ever_kept: bool = False

    @property
    def axis(self) -> int | None:
        return next((growth.axis for growth in self.growths.values()), None)

    @property
    def needed(self) -> Dim:
        assert self.axis is not None
        return self.past.shape[self.axis] + d.maximum(0, *(growth.count for growth in self.growths.values()))


def keep_state(
    graph: Region, signature: Signature, pairs: Mapping[str, str], ranges: Mapping[Dim, range], precision: Precision
) -> Signature:
    """Returns the signature without the state. At medium precision, a float32 cache is stored as float16."""
    remove_dead_code(graph)
    entry = graph.nodes[0]
    assert isinstance(entry.primitive, Inputs)
    inputs = dict(zip(entry.primitive.ports, entry.outputs, strict=True))
    results = dict(zip((port.name for port in signature.outputs), graph.results, strict=True))
    fed = {port: value for port, value in inputs.items() if port.name not in pairs}
    survey = _Survey(graph, fed)
    state = [survey.follow(port, inputs[port], results[pairs[port.name]]) for port in inputs if port not in fed]
    state.sort(key=lambda tensor: tensor.axis is None)
    slots = {
        x: Slot(number, survey.initial(x), x.axis, _most(x, ranges), bool(x.replacements))
        for number, x in enumerate(state)
    }

    _declare(entry, fed, slots)
    _drop_results(graph, {number for number, name in enumerate(results) if name in pairs.values()})
    writer = _Writer(graph)
    for tensor, slot in slots.items():
        is_narrow = precision is Precision.MEDIUM and slot.axis is not None and tensor.past.dtype is DType.f32
        writer.add(tensor, slot, DType.f16 if is_narrow else tensor.past.dtype)
    writer.finish()
    _prune_branches(graph, graph)
    return Signature(tuple(fed), tuple(port for port in signature.outputs if port.name not in pairs.values()))


class Equalities:
    """The extents that a graph checks to be equal."""

    def __init__(self, graph: Region) -> None:
        self._conditions = {node.primitive.condition for node in graph.walk() if isinstance(node.primitive, Check)}

    def hold(self, a: Dim, b: Dim) -> bool:
        return a == b or d.equal(a, b) in self._conditions

    def source(self, value: Value) -> Value:
        """Through slices that only spell its extents differently."""
        while (view := value.made_by(Slice)) and {*view.starts} == {0} and {*view.steps} == {1}:
            if not all(map(self.hold, view.shape, value.operands[0].shape)):
                break
            value = value.operands[0]
        return value


class _Survey:
    def __init__(self, graph: Region, fed: Mapping[Port, Value]) -> None:
        self._graph = graph
        self._equalities = Equalities(graph)
        self._known_on_entry = frozenset(graph.nodes[0].primitive.binds)
        self._fed_extents = [
            (name, extent)
            for port, value in fed.items()
            if isinstance(value.type, TensorType)
            for name, extent in zip(port.dims or (), value.shape, strict=True)
            if isinstance(name, str)
        ]

    def follow(self, port: Port, past: Value, present: Value) -> _Tensor:
        tensor = _Tensor(port, past, {}, {})
        for region, value in _ends(self._graph, present):
            if not isinstance(value.type, TensorType):
                raise ModelError(
                    f"what feeds input {port.name!r} has a rank that depends on the run, so it is no state"
                )
            # Optimum's merged decoders give an empty tensor for state that they have left alone.
            if self._equalities.source(value) is past or (region is not self._graph and 0 in value.shape):
                tensor.is_ever_kept = True
                continue
            growth = self._growth(past, self._equalities.source(value).node)
            if growth and tensor.axis in (None, growth.axis) and isinstance((port.dims or ())[growth.axis], str):
                tensor.growths[region] = growth
            else:
                tensor.replacements[region] = value
        return tensor

    def _growth(self, past: Value, node: Node | None) -> _Growth | None:
        total = None
        if node and isinstance(node.primitive, Evict | RaggedConcat):
            total = node.primitive.total
        if node and isinstance(node.primitive, Evict):
            node = node.inputs[0].node
        if node is None or not node.inputs or self._equalities.source(node.inputs[0]) is not past:
            return None
        if isinstance(node.primitive, Concat):
            axis = node.primitive.axis
        elif isinstance(node.primitive, RaggedConcat) and len(past.uses) == len(node.inputs[0].uses) == 1:
            axis = 2
        else:
            return None
        parts = node.inputs[1:] if isinstance(node.primitive, Concat) else node.inputs[1:2]
        count = d.total(part.shape[axis] for part in parts)
        # Room is made on entry, before anything holds the buffer's address.
        return _Growth(node, axis, count, total) if count.leaves <= self._known_on_entry else None

    def initial(self, tensor: _Tensor) -> tuple[int | Symbol, ...]:
        return tuple(self._initial(tensor, axis) for axis in range(tensor.past.rank))

    def _initial(self, tensor: _Tensor, axis: int) -> int | Symbol:
        """An open extent is that of an input with its name, or else whatever the model requires it to equal."""
        extent, name = tensor.past.shape[axis], (tensor.port.dims or ())[axis]
        if axis == tensor.axis or isinstance(name, int):
            return extent.value or 0
        nexts = [growth.node.output.shape[axis] for growth in tensor.growths.values()]
        nexts += [value.shape[axis] for value in tensor.replacements.values() if value.rank > axis]
        nexts += [part.shape[axis] for growth in tensor.growths.values() for part in growth.node.inputs[1:2]]
        namesakes = [other for label, other in self._fed_extents if label == name != _UNNAMED]
        others = [*(other for _, other in self._fed_extents), *(x for x in nexts if x.value is not None)]
        # State that is written once starts empty, rather than as zeros that nothing reads.
        given = [] if tensor.is_ever_kept else nexts
        for other in [*namesakes, *(x for x in others if self._equalities.hold(extent, x) or x in given)]:
            return other.symbol if other.value is None else other.value
        # What a run keeps or broadcasts is a batch, and what it changes is a length.
        is_batch = any(x.value is None and d.broadcast(extent, x) == x for x in nexts)
        return 1 if is_batch or not nexts else 0


def _ends(region: Region, value: Value) -> Iterator[tuple[Region, Value]]:
    """The regions that decide a result of `region`, each with what it gives."""
    if value.made_by(Box) and value.operands:
        value = value.operands[0]
    if value.node and value.made_by(If) and value.node in region.nodes:
        for branch in value.node.regions:
            yield from _ends(branch, branch.results[value.node.outputs.index(value)])
    else:
        yield region, value


def _most(tensor: _Tensor, ranges: Mapping[Dim, range]) -> int:
    if tensor.axis is None:
        return 0
    bounded = {x: d.symbol(x.symbol.name, sizes[0], sizes[-1]) for x, sizes in ranges.items()}
    return Substitution(bounded).dim(tensor.needed).high


def _declare(entry: Node, fed: Mapping[Port, Value], slots: Mapping[_Tensor, Slot]) -> None:
    """Moves the state behind the other inputs."""
    growing = {region for tensor in slots for region in tensor.growths}
    can_truncate = bool(growing) and all(_is_written_once(x, growing) for x in slots if x.axis is None)
    entry.outputs = [*fed.values(), *(tensor.past for tensor in slots)]
    types = tuple(value.type for value in entry.outputs)
    symbols = tuple(x.symbol for type in types if isinstance(type, TensorType) for x in type.shape if x.value is None)
    ports = (*fed, *(tensor.port for tensor in slots))
    entry.primitive = StreamInputs(symbols, ports, types, tuple(slots.values()), can_truncate)


def _is_written_once(tensor: _Tensor, growing: set[Region]) -> bool:
    """Whether no run that appends to a cache also replaces it."""
    return all(
        {*region.with_nested()}.isdisjoint(growing) and not any(region in other.with_nested() for other in growing)
        for region in tensor.replacements
    ) and (len(growing) == 1 or not tensor.replacements)


class _Writer:
    def __init__(self, graph: Region) -> None:
        self._graph = graph
        self._opening: list[Node] = []
        self._closing: dict[Region, list[Node]] = defaultdict(list)
        self._appending: dict[Node, tuple[_Growth, Slot, Value, Dim]] = {}
        self._views: dict[Value, Value] = {}

    def add(self, tensor: _Tensor, slot: Slot, dtype: DType) -> None:
        past, origins = tensor.past, (f"state {tensor.port.name!r}",)
        with builder.at(builder.Cursor(self._opening, origins)):
            buffer = append(_opening(tensor, slot, dtype)).output
            self._views[past] = _held(buffer, past.tensor)
        for growth in tensor.growths.values():
            self._appending[growth.node] = growth, slot, buffer, past.shape[growth.axis]
        for region, value in tensor.replacements.items():
            with builder.at(builder.Cursor(self._closing[region], origins, is_conditional=region is not self._graph)):
                _require_fit(value, tensor.port)
                append(Replace(slot, is_only=region is self._graph and slot.axis is None), t.cast(value, dtype))

    def finish(self) -> None:
        for region, nodes in self._closing.items():
            region.nodes[-1:-1] = nodes
        self._graph.nodes[1:1] = self._opening
        self._graph.nodes.insert(-1, Node(Close(), (), (), ()))
        rewrite(self._graph, self._appended)
        for past, view in self._views.items():
            past.replace_with(view)

    def _appended(self, node: Node) -> Value | None:
        if node not in self._appending:
            return None
        growth, slot, buffer, length = self._appending[node]
        if growth.total is None:
            new, starts = t.concat(node.inputs[1:], growth.axis), []
        else:
            _, new, *starts = node.inputs
            text = "its total_sequence_length is {}, but the stream has {} positions and gets {} more"
            check(d.equal(growth.total, length + growth.count), text, growth.total, length, growth.count)
        appended = append(Append(slot, length), buffer, t.cast(new, buffer.dtype), *starts).output
        return _held(appended, node.output.tensor)


def _opening(tensor: _Tensor, slot: Slot, dtype: DType) -> Open:
    if slot.axis is None:
        return Open(slot, tensor.past.tensor)
    capacity = d.symbol(f"state_capacity{slot.number}", 0, min(slot.most + CAPACITY_STEP - 1, d.MAX_EXTENT))
    type = TensorType(dtype, replaced(tensor.past.shape, slot.axis, capacity))
    return Open(slot, type, capacity.symbol, tensor.needed)


def _held(buffer: Value, type: TensorType) -> Value:
    """The part of a buffer that is in use. Kernels read it where it lies."""
    return t.cast(t.strided(buffer, [0] * buffer.rank, [1] * buffer.rank, type.shape), type.dtype)


def _require_fit(value: Value, port: Port) -> None:
    dims = port.dims or ()
    if value.rank != len(dims):
        raise ModelError(f"what feeds input {port.name!r} has a rank of {value.rank}, not {len(dims)}")
    for axis, (extent, declared) in enumerate(zip(value.shape, dims, strict=True)):
        if isinstance(declared, int):
            check(d.equal(extent, declared), f"its next extent on axis {axis} is {{}}, not {declared}", extent)


def _drop_results(region: Region, positions: set[int]) -> None:
    end = region.nodes.pop()
    end.detach()
    kept = [value for position, value in enumerate(end.inputs) if position not in positions]
    region.nodes.append(Node(end.primitive, kept, (), end.origins))


def _prune_branches(graph: Region, region: Region) -> None:
    """An If whose branches write state stays, but without the results that nothing uses any more."""
    for node in reversed(region.nodes):
        writes = (isinstance(inner.primitive, Append | Replace) for branch in node.regions for inner in branch.walk())
        if not isinstance(node.primitive, If) or not any(writes):
            continue
        mentioned = _mentioned(graph, without=node)
        own = [leaves_in(value.type).intersection(node.primitive.symbols) for value in node.outputs]
        dead = {n for n, value in enumerate(node.outputs) if not value.uses and own[n].isdisjoint(mentioned)}
        gone = frozenset().union(*(own[n] for n in dead))
        node.outputs = [value for number, value in enumerate(node.outputs) if number not in dead]
        symbols = tuple(symbol for symbol in node.primitive.symbols if symbol not in gone)
        node.primitive = StatefulIf(symbols, node.primitive.condition, tuple(value.type for value in node.outputs))
        for branch in node.regions:
            _drop_results(branch, dead)
            for box in [x for x in branch.nodes if isinstance(x.primitive, Box) and not x.output.uses]:
                box.detach()
                branch.nodes.remove(box)
            _prune_branches(graph, branch)


def _mentioned(graph: Region, without: Node) -> set[Leaf]:
    return {leaf for node in graph.walk() if node is not without for leaf in node.primitive.mentions()}
