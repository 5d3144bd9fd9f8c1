"""The time loop of a recurrent layer. A team of threads takes a unit: the products of its gates, and then its cell.

A small layer is one launch, in which a block takes a sequence through all its steps. A large one needs the whole GPU
for its weights, so each step is a launch. A stage reads one copy of the states and writes the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....compiler.ir import dims as d
from ....compiler.ir.arithmetic import where
from ....compiler.ir.dims import Dim, dim
from ....compiler.ir.dtypes import DType
from ....compiler.ir.indexing import flatten
from ....compiler.ir.integers import as_dim
from ....compiler.ir.scalars import Expr, Message, fault, lift
from ....compiler.kernel.ir import Buffer, Evaluate
from ....compiler.lowering.group import Bindings
from ....compiler.routines.recurrence import Recurrence, Units
from ..operands import Side
from ..statements import WARP, GpuBuilder
from ..thin_products import line_products, own_item
from ..weights import columns_of, weights_side

_RESIDENT_THREADS = 512
# What one multiprocessor reads from the cache in about the time of a launch.
_RESIDENT_BYTES = 256 << 10
# Sequences that share one reading of the weights, in a large layer.
_SEQUENCES_PER_WARP = 4
_FIRST_WEIGHTS = 3


def write_recurrence(k: GpuBuilder, recurrence: Recurrence, bindings: Bindings, results: Sequence[Buffer]) -> None:
    n, stages = recurrence.sizes, len(recurrence.layer.stages)
    inputs, parameters, lengths, *others = (source.buffer for source in bindings.sources)
    history, *last_states = results
    weights = [weights_side(bindings, columns_of(x.elements), 1) for x in bindings.sources[_FIRST_WEIGHTS:][:stages]]
    states = k.scratch("states", history.dtype, 2 * len(last_states) * n.directions * n.batch * n.units)
    loop = _Loop(k, recurrence, inputs, parameters, lengths, weights, states, history, last_states)
    loop.begin(others[stages:])
    if (n.gates * n.units * n.units).high * weights[0].dtype.bytes <= _RESIDENT_BYTES:
        loop.by_sequences()
    else:
        loop.by_steps()


@dataclass(frozen=True)
class _Loop:
    k: GpuBuilder
    recurrence: Recurrence
    inputs: Buffer
    parameters: Buffer
    lengths: Buffer
    weights: Sequence[Side]
    states: Buffer
    history: Buffer
    last_states: Sequence[Buffer]

    def _state_offset(self, side: d.DimLike, number: int, direction: Dim, row: Dim, unit: Dim) -> Dim:
        n = self.recurrence.sizes
        shape = d.shape_of([2, len(self.last_states), n.directions, n.batch, n.units])
        return flatten(d.shape_of([side, number, direction, row, unit]), shape)

    def begin(self, first_states: Sequence[Buffer]) -> None:
        k, n = self.k, self.recurrence.sizes
        grid = [n.directions, n.batch, n.units]
        with k.teams(d.product(grid), 1) as (item, _):
            direction, row, unit = k.locate(item, grid)
            for number, (first, last) in enumerate(zip(first_states, self.last_states, strict=True)):
                k.store(self.states, self._state_offset(0, number, direction, row, unit), first[item])
                k.store(last, item, first[item])
            if error := self.recurrence.bad_length:
                length = k.bind(self.lengths[row])
                with k.branch(1 - d.within(length, n.steps + 1)):
                    k.emit(Evaluate(fault(DType.i64, Message(error.text, (length, n.steps)))))

    def by_sequences(self) -> None:
        k, n = self.k, self.recurrence.sizes
        team = min(1 << max(_RESIDENT_THREADS // max(n.units.high, 1), 1).bit_length() - 1, WARP)
        with k.grid(n.directions * n.batch, _RESIDENT_THREADS) as (block, thread):
            direction, row = k.locate(block, [n.directions, n.batch])
            which, member = k.locate(thread, [_RESIDENT_THREADS // team, team])
            with k.loop(0, n.steps) as step:
                for stage in range(len(self.weights)):
                    with k.loop(0, n.units, _RESIDENT_THREADS // team) as first:
                        self._advance(step, stage, direction, [row], first + which, member, team)
                    k.barrier()

    def by_steps(self) -> None:
        k, n = self.k, self.recurrence.sizes
        height = max(min(n.batch.high, _SEQUENCES_PER_WARP), 1)
        grid = [n.directions, n.units, d.ceildiv(n.batch, height)]
        with k.loop(0, n.steps) as step:
            for stage in range(len(self.weights)):
                with k.teams(d.product(grid), WARP) as (item, lane):
                    direction, unit, band = k.locate(item, grid)
                    self._advance(step, stage, direction, [band * height + i for i in range(height)], unit, lane, WARP)

    def _advance(
        self, step: Dim, stage: int, direction: Dim, rows: list[Dim], unit: Dim, member: Dim, team: int
    ) -> None:
        """The `rows` are consecutive. They and the `unit` may be beyond the last, since whole warps have to shuffle."""
        k, n = self.k, self.recurrence.sizes
        source, gates = self.recurrence.layer.stages[stage].source, self.recurrence.layer.stages[stage].gates
        side = k.bind((step * len(self.weights) + stage) % 2)

        def state(_: object, row: Dim, i: Dim) -> Expr:
            return self.states[self._state_offset(side, source, direction, row, i)]

        sums = line_products(
            k,
            Side(n.batch, n.units, state, self.states.dtype),
            self.weights[stage],
            (direction,),
            [k.bind(d.minimum(row, n.batch - 1)) for row in rows],
            [k.bind(number * n.units + d.minimum(unit, n.units - 1)) for number in range(len(gates))],
            member,
            team,
        )
        products = [own_item(of_gate, member) for of_gate in zip(*sums, strict=True)]
        row = rows[0] + member
        with k.branch(d.less(member, len(rows)) * d.less(row, n.batch) * d.less(unit, n.units)):
            self._finish(step, stage, side, direction, k.bind(row), k.bind(unit), products)

    def _time(self, step: Dim, direction: Dim, row: Dim) -> tuple[Dim, Dim]:
        """A step's position in its sequence, and whether that is still within the sequence's length."""
        k, steps, reversals = self.k, self.recurrence.sizes.steps, self.recurrence.layer.is_reversed
        length = k.bind(d.clamp(as_dim(self.lengths[row]), 0, steps)) if self.recurrence.bad_length else steps
        is_live = d.less(step, length)
        is_reversed = d.choose(direction, reversals[-1], reversals[0])
        return k.bind(d.choose(is_reversed * is_live, length - 1 - step, step)), is_live

    def _finish(
        self, step: Dim, stage: int, side: Dim, direction: Dim, row: Dim, unit: Dim, products: list[Expr]
    ) -> None:
        k, n, layer = self.k, self.recurrence.sizes, self.recurrence.layer
        time, is_live = self._time(step, direction, row)
        offset = flatten((direction, row, unit), (n.directions, n.batch, n.units))
        inputs = [
            k.let(self.inputs[flatten((time, row, direction, dim(gate), unit), n.inputs)])
            for gate in layer.stages[stage].gates
        ]
        olds = [
            k.let(self.states[self._state_offset(side, number, direction, row, unit)])
            for number in range(len(self.last_states))
        ]
        parameters = [
            self.parameters[(direction * n.parameters + number) * n.units + unit] for number in range(n.parameters)
        ]
        for is_second in [False] if layer.alike else k.either(d.equal(direction, 1)):
            news = layer.stages[stage].update(Units(is_second, inputs, products, olds, parameters, k.let))
            for number, old in enumerate(olds):
                value = k.let(where(lift(is_live, DType.bool), news[number], old)) if number in news else old
                k.store(self.states, self._state_offset(1 - side, number, direction, row, unit), value)
                if number in news:
                    k.store(self.last_states[number], offset, value)
                if number in news and number == 0:
                    position = time * n.directions * n.batch * n.units + offset
                    k.store(self.history, position, where(lift(is_live, DType.bool), value, 0))
