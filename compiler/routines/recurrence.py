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
from ..ir.indexing import flatten
from ..ir.integers import as_dim
from ..ir.scalars import Expr, Message, lift
from ..ir.substitution import estimate
from ..ir.types import TensorType
from ..kernel.builder import KernelBuilder, Lanes
from ..kernel.ir import Buffer
from .products import Matrices, Multiplying, Pack, dense, routine_with_products
from .tracing import LANES

# Larger weights do not stay in one core's cache, so threads share out each step instead of the sequences.
_RESIDENT_BYTES = 192 << 10
# More in one item would leave a small batch to one thread.
_MOST_SEQUENCES = 4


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


@dataclass(frozen=True)
class Sizes:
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
        return self.directions * self.batch, self.gates, self.units


@dataclass(frozen=True)
class Recurrence(Multiplying):
    """The operands are the inputs, the parameters, the lengths, each stage's weights and the first states.

    A stage's weights are [directions, units, its gates * units]. Without `bad_length`, the lengths mean nothing.
    """

    layer: Layer
    sizes: Sizes
    bad_length: Message | None


def recur(
    layer: Layer, inputs: Value, weights: Value, states: Sequence[Value], parameters: Value, lengths: Value | None
) -> list[Value]:
    """Returns the hidden states [steps, directions, batch, units], and then each last state.

    `inputs` are [steps, batch, directions, gates, units], `weights` [directions, gates, units, units],
    each of `states` [directions, batch, units], and `parameters` [directions, any, units].
    """
    steps, batch, directions, gates, units = inputs.shape
    sizes = Sizes(steps, batch, directions, gates, units, int(parameters.shape[1]))
    matrices = [_of_stage(weights, stage) for stage in layer.stages]
    is_large = estimate(weights.tensor.bytes) > _RESIDENT_BYTES * len(layer.is_reversed)
    limits = t.full([batch], 0, inputs.dtype) if lengths is None else lengths
    bad_length = None if lengths is None else message("a sequence has the length {}, but there are {} steps", 0, steps)
    stages, count = len(matrices), len(states)
    matrix_types = [matrix.tensor for matrix in matrices]

    def recurrence(
        k: KernelBuilder, pack: Pack, projected: Buffer, vectors: Buffer, stops: Buffer, *buffers: Buffer
    ) -> None:
        initial, history, final = buffers[stages : stages + count], buffers[stages + count], buffers[-count:]
        if bad_length is not None:
            with k.loop(0, batch) as row:
                length = k.bind(stops[row])
                k.require(d.within(length, steps + 1), Message(bad_length.text, (length, steps)))
        with k.loop(0, directions * batch) as row:
            for lanes in k.vectors(units, LANES):
                for source, state in zip(initial, final, strict=True):
                    k.store(state, row * units + lanes.index, source[row * units + lanes.index], lanes.mask)
        sums = k.scratch("sums", projected.dtype, d.product(sizes.sums))
        packed = [pack(dense(buffer, type)) for buffer, type in zip(buffers, matrix_types, strict=False)]
        loop = _Loop(k, layer, sizes, projected, vectors, stops if bad_length else None, packed, sums, history, final)
        if is_large:
            loop.by_steps()
        else:
            loop.by_sequences()

    operands = [inputs, parameters, limits, *matrices, *states]
    results = [TensorType(inputs.dtype, (steps, directions, batch, units)), *(state.tensor for state in states)]
    return routine_with_products(Recurrence(recurrence, layer, sizes, bad_length), operands, results)


def _of_stage(weights: Value, stage: Stage) -> Value:
    own = t.narrow(weights, 1, stage.gates.start, len(stage.gates))
    directions, gates, units, _ = own.shape
    return t.swap_last_axes(t.reshape(own, (directions, gates * units, units)))


@dataclass(frozen=True)
class _Loop:
    """The states are updated in place, in the buffers of the results."""

    k: KernelBuilder
    layer: Layer
    sizes: Sizes
    inputs: Buffer
    parameters: Buffer
    lengths: Buffer | None
    weights: Sequence[Matrices]
    sums: Buffer
    history: Buffer
    states: Sequence[Buffer]

    def by_sequences(self) -> None:
        """An item takes a few sequences through all their steps."""
        k, n = self.k, self.sizes
        most = min(self.weights[0].mr, _MOST_SEQUENCES)
        grid = [n.directions, d.ceildiv(n.batch, most)]
        cost = n.steps * d.minimum(n.batch, most) * n.gates * n.units * (n.units // 8 + 4)
        with k.parallel(d.product(grid), cost) as item:
            direction, band = k.locate(item, grid)
            first = band * most
            count = k.bind(d.clamp(n.batch - first, 1, most))
            with k.loop(0, n.steps) as step:
                with k.loop(first, first + count) as row:
                    self._prefetch(step, direction, row)
                for stage, weights in zip(self.layer.stages, self.weights, strict=True):
                    panels = d.ceildiv(len(stage.gates) * n.units, weights.nr)
                    with k.loop(0, panels) as panel:
                        # To and fro, so that a step starts with the weights that the last one left in cache.
                        turned = k.position(lift(d.choose(d.equal(step % 2, 0), panel, panels - 1 - panel)), panels)
                        self._multiply(stage, weights, direction, turned, first, count)
                    with k.loop(first, first + count) as row:
                        self._finish(stage, step, direction, row)

    def by_steps(self) -> None:
        """An item takes a panel through one stage, so a thread keeps its share of the weights in cache."""
        k, n = self.k, self.sizes
        with k.loop(0, n.steps) as step:
            for stage, weights in zip(self.layer.stages, self.weights, strict=True):
                grid = [n.directions, d.ceildiv(len(stage.gates) * n.units, weights.nr)]
                with k.parallel(d.product(grid), n.batch * n.units * weights.nr // 8) as item:
                    direction, panel = k.locate(item, grid)
                    self._multiply(stage, weights, direction, panel, dim(0), n.batch)
                grid = [n.directions, n.batch]
                with k.parallel(d.product(grid), n.gates * n.units * 2) as item:
                    self._finish(stage, step, *k.locate(item, grid))

    def _multiply(self, stage: Stage, weights: Matrices, direction: Dim, panel: Dim, first: Dim, count: Dim) -> None:
        k, n = self.k, self.sizes
        top = direction * n.batch + first

        def state(row: Dim) -> Buffer:
            return k.pointer(self.states[stage.source], (top + row) * n.units)

        for row, columns, total in weights.multiply((direction,), panel, count, state):
            k.store(self.sums, (top + row) * n.gates * n.units + columns.index, total, columns.mask)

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
