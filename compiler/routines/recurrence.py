"""The time loop of a recurrent layer, as one kernel.

The inputs' share of the gates is computed beforehand, for all steps at once. A step multiplies the hidden state
by weights that are packed in panels, and then finishes the gates a vector at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir import dims as d
from ..ir import tensors as t
from ..ir.builder import message
from ..ir.dims import Dim, Shape, dim
from ..ir.graph import Value
from ..ir.indexing import flatten, unflatten
from ..ir.integers import as_dim
from ..ir.scalars import Expr
from ..ir.substitution import estimate
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder, Lanes
from ..kernel.ir import Buffer
from .tiles import PANEL, TILE, multiply, padded_to, row_tiles
from .tracing import LANES, routine

# Larger weights do not stay in one core's cache, so threads share out each step instead of the sequences.
_RESIDENT_BYTES = 192 << 10


@dataclass(frozen=True)
class Units:
    """What a cell sees of some hidden units of one sequence in one step.

    `inputs` and `products` are the two shares of each of the stage's gates. `states` are as the last step or
    stage left them, the hidden state first. `parameters` are the layer's further vectors. `let` computes
    once what several new states depend on.
    """

    direction: int
    inputs: Sequence[Expr]
    products: Sequence[Expr]
    states: Sequence[Expr]
    parameters: Sequence[Expr]
    let: Callable[[Expr], Expr]


@dataclass(frozen=True)
class Stage:
    """Multiplies the state `source` by the weights of `gates`. Then `update` gives new values to some states."""

    gates: range
    source: int
    update: Callable[[Units], dict[int, Expr]]


@dataclass(frozen=True)
class Layer:
    """`is_reversed` has an entry for each direction. Unless they are `alike`, each gets code of its own."""

    stages: Sequence[Stage]
    is_reversed: Sequence[bool]
    alike: bool


def recur(
    layer: Layer, inputs: Value, weights: Value, states: Sequence[Value], parameters: Value, lengths: Value | None
) -> list[Value]:
    """Returns the hidden states [steps, directions, batch, units], and then each last state.

    `inputs` are [steps, batch, directions, gates, units], `weights` [directions, gates, units, units],
    each of `states` [directions, batch, units], and `parameters` [directions, any, units].
    """
    steps, batch, directions, gates, units = inputs.shape
    sizes = _Sizes(steps, batch, directions, gates, units, int(parameters.shape[1]))
    panels = [_packed(weights, stage) for stage in layer.stages]
    is_large = estimate(weights.tensor.bytes) > _RESIDENT_BYTES * len(layer.is_reversed)
    operands = [inputs, parameters, t.full([batch], 0, inputs.dtype) if lengths is None else lengths, *panels, *states]

    def recurrence(k: KernelBuilder, projected: Buffer, vectors: Buffer, limits: Buffer, *buffers: Buffer) -> None:
        stages, count = len(panels), len(states)
        initial, history, final = buffers[stages : stages + count], buffers[stages + count], buffers[-count:]
        if lengths is not None:
            with k.loop(0, batch) as row:
                length = k.bind(limits[row])
                error = message("a sequence has the length {}, but there are {} steps", length, steps)
                k.require(d.within(length, steps + 1), error)
        with k.loop(0, directions * batch) as row:
            for lanes in k.vectors(units, LANES):
                for source, state in zip(initial, final, strict=True):
                    k.store(state, row * units + lanes.index, source[row * units + lanes.index], lanes.mask)
        sums = k.scratch("sums", inputs.dtype, d.product(sizes.sums))
        stops = None if lengths is None else limits
        loop = _Loop(k, layer, sizes, projected, vectors, stops, buffers[:stages], sums, history, final)
        if is_large:
            loop.by_steps()
        else:
            loop.by_sequences()

    history = TensorType(inputs.dtype, (steps, directions, batch, units))
    return routine(recurrence, operands, [history, *(state.tensor for state in states)])


def _block(stage: Stage) -> int:
    """How many units, with all the stage's gates, make a tile for one row."""
    return LANES * max(TILE // len(stage.gates), 1)


def _packed(weights: Value, stage: Stage) -> Value:
    """[directions, blocks, depth, gates, units of a block], padded with zeros."""
    block = _block(stage)
    own = padded_to(t.narrow(weights, 1, stage.gates.start, len(stage.gates)), 2, block)
    directions, gates, units, depth = own.shape
    return t.transpose(t.reshape(own, (directions, gates, units // block, block, depth)), [0, 2, 4, 1, 3])


@dataclass(frozen=True)
class _Sizes:
    steps: Dim
    batch: Dim
    directions: Dim
    gates: Dim
    units: Dim
    parameters: int

    @property
    def inputs(self) -> Shape:
        return self.steps, self.batch, self.directions, self.gates, self.units

    @property
    def sums(self) -> Shape:
        return self.directions * self.batch, self.gates, d.round_up(self.units, PANEL)


@dataclass(frozen=True)
class _Loop:
    """The states are updated in place, in the buffers of the results."""

    k: KernelBuilder
    layer: Layer
    sizes: _Sizes
    inputs: Buffer
    parameters: Buffer
    lengths: Buffer | None
    panels: Sequence[Buffer]
    sums: Buffer
    history: Buffer
    states: Sequence[Buffer]

    def by_sequences(self) -> None:
        """An item takes a few sequences through all their steps."""
        k, n = self.k, self.sizes
        grid = [n.directions, d.ceildiv(n.batch, TILE)]
        cost = n.steps * d.minimum(n.batch, TILE) * n.gates * n.units * (n.units // 8 + 4)
        with k.parallel(d.product(grid), cost) as item:
            direction, band = (k.bind(i) for i in unflatten(item, grid))
            rows = band * TILE, k.bind(d.minimum((band + 1) * TILE, n.batch))
            with k.loop(0, n.steps) as step:
                with k.loop(*rows) as row:
                    self._prefetch(step, direction, row)
                for stage, panels in zip(self.layer.stages, self.panels, strict=True):
                    blocks = d.ceildiv(n.units, _block(stage))
                    with k.loop(0, blocks) as block:
                        # To and fro, so that a step starts with the weights that the last one left in cache.
                        turned = k.bind(d.choose(d.equal(step % 2, 0), block, blocks - 1 - block))
                        self._multiply(stage, panels, direction, turned, *rows)
                    with k.loop(*rows) as row:
                        self._finish(stage, step, direction, row)

    def by_steps(self) -> None:
        """An item takes a block of units through one stage, so a thread keeps its share of the weights in cache."""
        k, n = self.k, self.sizes
        with k.loop(0, n.steps) as step:
            for stage, panels in zip(self.layer.stages, self.panels, strict=True):
                grid = [n.directions, d.ceildiv(n.units, _block(stage))]
                with k.parallel(d.product(grid), n.batch * n.units * TILE * 2) as item:
                    direction, block = (k.bind(i) for i in unflatten(item, grid))
                    self._multiply(stage, panels, direction, block, dim(0), n.batch)
                grid = [n.directions, n.batch]
                with k.parallel(d.product(grid), n.gates * n.units * 2) as item:
                    self._finish(stage, step, *(k.bind(i) for i in unflatten(item, grid)))

    def _multiply(self, stage: Stage, panels: Buffer, direction: Dim, block: Dim, first: Dim, end: Dim) -> None:
        k, n = self.k, self.sizes
        size, width = _block(stage), len(stage.gates) * _block(stage)
        weights = k.pointer(panels, (direction * d.ceildiv(n.units, size) + block) * n.units * width)
        for rows, columns in row_tiles(k, first, end, width, n.batch):
            starts = [direction * n.batch + row for row in rows]
            states = [k.pointer(self.states[stage.source], start * n.units) for start in starts]
            for number, column, total in multiply(k, states, columns, n.units, lambda i, j: weights[i * width + j]):
                gate, unit = unflatten(column - d.lane(LANES), d.shape_of([len(stage.gates), size]))
                k.store(self.sums, flatten((starts[number], gate, block * size + unit + d.lane(LANES)), n.sums), total)

    def _time(self, step: Dim, direction: Dim, row: Dim) -> tuple[Dim, Dim]:
        """A step's position in its sequence, and whether that is still within the sequence's length."""
        length = self.sizes.steps if self.lengths is None else self.k.bind(as_dim(self.lengths[row]))
        is_reversed = d.choose(direction, self.layer.is_reversed[-1], self.layer.is_reversed[0])
        is_live = d.less(step, length)
        return self.k.bind(d.choose(is_reversed * is_live, length - 1 - step, step)), is_live

    def _prefetch(self, step: Dim, direction: Dim, row: Dim) -> None:
        """What `_finish` will touch may be in another core's cache, and nothing there could hide the wait."""
        k, n = self.k, self.sizes
        time, _ = self._time(step, direction, row)
        with k.loop(0, n.gates * n.units, LANES) as offset:
            k.prefetch(self.inputs, flatten((time, row, direction), n.inputs[:3]) * n.gates * n.units + offset)
        with k.loop(0, n.units, LANES) as offset:
            k.prefetch(self.history, ((time * n.directions + direction) * n.batch + row) * n.units + offset)

    def _finish(self, stage: Stage, step: Dim, direction: Dim, row: Dim) -> None:
        k, layer, n, units = self.k, self.layer, self.sizes, self.sizes.units
        time, is_live = self._time(step, direction, row)
        start = direction * n.batch + row

        def update(which: int, lanes: Lanes) -> dict[int, Expr]:
            def load(buffer: Buffer, offset: Dim) -> Expr:
                return k.let(lanes.guard(buffer[offset], 0))

            unit, count = lanes.index, n.parameters
            seen = Units(
                which,
                [load(self.inputs, flatten((time, row, direction, gate, unit), n.inputs)) for gate in stage.gates],
                [load(self.sums, flatten((start, number, unit), n.sums)) for number in range(len(stage.gates))],
                [load(state, start * units + unit) for state in self.states],
                [load(self.parameters, (direction * count + number) * units + unit) for number in range(count)],
                k.let,
            )
            return {number: k.let(value) for number, value in stage.update(seen).items()}

        for is_second in [False] if layer.alike else k.either(d.equal(direction, 1)):
            for lanes in k.vectors(units, LANES):
                for number, value in update(is_second, lanes).items():
                    state, offset = self.states[number], start * units + lanes.index
                    k.store(state, offset, value, lanes.mask * is_live)
                    if number == 0:
                        position = time * n.directions * n.batch * units + offset
                        k.store(self.history, position, value.apply("select", is_live, value, 0), lanes.mask)
