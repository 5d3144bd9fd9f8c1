"""RNN, GRU and LSTM: their cells, and their operands in the shapes that `recurrence` takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip as clamp
from ...ir.arithmetic import where
from ...ir.builder import refusal
from ...ir.dims import DimLike
from ...ir.graph import Value
from ...ir.scalars import Expr
from ...routines.recurrence import Layer, Stage, Units, recur
from ..registry import operator
from .activations import ACTIVATIONS
from .operands import Floats, require_one_of, require_rank, require_same_type, require_shape

Activation = Callable[[Expr], Expr]

_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _shaped(x: Value, shape: Sequence[DimLike], what: str) -> Value:
    """`x`, which must have this shape, in its compute type."""
    return t.cast(require_shape(x, shape, what), x.dtype.compute)


class _Network:
    """The operands and attributes that the three operators share."""

    def __init__(
        self, x: Value, w: Value, r: Value, bias: Value | None, lengths: Value | None, gates: int,
        direction: str, hidden_size: int | None, layout: int, limit: float | None,
    ) -> None:  # fmt: skip
        require_one_of("direction", direction, _REVERSALS)
        require_one_of("layout", layout, (0, 1))
        require_rank(x, 3, 3)
        require_rank(w, 3, 3, "W")
        require_rank(r, 3, 3, "R")
        if (hidden_size is not None and hidden_size < 1) or (limit is not None and limit <= 0):
            raise refusal("its hidden_size and its clip must be positive")
        require_same_type(x, w, r, bias)
        self._dtype, self._layout, self._limit, self._reversals = x.dtype, layout, limit, _REVERSALS[direction]
        count, units = len(self._reversals), d.dim(hidden_size or r.shape[2])
        self.directions, self.units = count, units
        self._x = t.cast(t.transpose(x, [1, 0, 2]) if layout else x, x.dtype.compute)
        self._w = t.reshape(_shaped(w, [count, gates * units, w.shape[2]], "W"), [count * gates * units, w.shape[2]])
        self._r = t.reshape(_shaped(r, [count, gates * units, units], "R"), [count, gates, units, units])
        self._lengths = None if lengths is None else _shaped(lengths, self._x.shape[1:2], "sequence_lens")
        biases = self.vectors(bias, 2 * gates, "B")
        self.input_bias, self.recurrent_bias = (t.narrow(biases, 1, start, gates) for start in (0, gates))
        self._alike = True

    def vectors(self, given: Value | None, count: int, what: str) -> Value:
        """[directions, count, units]."""
        shape = self.directions, count, self.units
        if given is None:
            return t.full(shape, 0, self._x.dtype)
        return t.cast(t.reshape(_shaped(given, [self.directions, count * self.units], what), shape), self._x.dtype)

    def state(self, given: Value | None, what: str = "") -> Value:
        shape = self.directions, self._x.shape[1], self.units
        if given is None:
            return t.full(shape, 0, self._x.dtype)
        require_rank(given, 3, 3, what)
        require_same_type(self._x, t.cast(given, given.dtype.compute))
        return _shaped(t.transpose(given, [1, 0, 2]) if self._layout else given, shape, what)

    def functions(self, names: Sequence[str], each: int, alphas: Floats, betas: Floats) -> list[list[Activation]]:
        """For each direction. Only the functions that take an alpha or a beta use one up."""
        names = [name.lower() for name in (names if len(names) > each else [*names] * self.directions)]
        if len(names) not in (each * self.directions, 2 * each):
            raise refusal(f"it needs {each} activations for each direction")
        supplies = {"alpha": iter(alphas), "beta": iter(betas)}
        chosen = []
        for name in names:
            require_one_of("activations", name, ACTIVATIONS)
            chosen.append((name, {key: next(supplies[key], default) for key, default in ACTIVATIONS[name][1].items()}))
        self._alike = self.directions == 1 or chosen[:each] == chosen[each:]
        made: list[Activation] = [functools.partial(ACTIVATIONS[name][0], **options) for name, options in chosen]
        return [made[:each], made[each:]]

    def clipped(self, x: Expr) -> Expr:
        return x if self._limit is None else clamp(x, -self._limit, self._limit)

    def run(
        self, stages: Sequence[Stage], bias: Value, states: Sequence[Value], parameters: Value | None = None
    ) -> list[Value]:
        projected = t.matmul(self._x, t.swap_last_axes(self._w)) + t.reshape(bias, [bias.tensor.size])
        history, *last = recur(
            Layer(stages, self._reversals, self._alike),
            t.reshape(projected, (*self._x.shape[:2], *bias.shape)),
            self._r,
            states,
            self.vectors(None, 0, "") if parameters is None else parameters,
            self._lengths,
        )
        if self._lengths is not None:
            # As in ONNX Runtime, an empty sequence ends in zeros rather than in its initial state.
            last = [where(t.unsqueeze(self._lengths, [1]) > 0, state, 0) for state in last]
        if self._layout:
            history, last = t.transpose(history, [2, 0, 1, 3]), [t.transpose(state, [1, 0, 2]) for state in last]
        return [t.cast(result, self._dtype) for result in (history, *last)]


def _totals(units: Units) -> list[Expr]:
    return [given + product for given, product in zip(units.inputs, units.products, strict=True)]


@operator("RNN", since=7)
def rnn(
    x: Value, w: Value, r: Value, bias: Value | None = None, lengths: Value | None = None, hidden: Value | None = None,
    *, direction: str, activations: Sequence[str], activation_alpha: Floats = (), activation_beta: Floats = (),
    clip: float | None = None, hidden_size: int | None = None, layout: int = 0,
) -> list[Value]:  # fmt: skip
    net = _Network(x, w, r, bias, lengths, 1, direction, hidden_size, layout, clip)
    functions = net.functions(activations, 1, activation_alpha, activation_beta)

    def cell(units: Units) -> dict[int, Expr]:
        return {0: functions[units.direction][0](net.clipped(*_totals(units)))}

    return net.run([Stage(range(1), 0, cell)], net.input_bias + net.recurrent_bias, [net.state(hidden, "initial_h")])


@operator("GRU", since=7)
def gru(
    x: Value, w: Value, r: Value, bias: Value | None = None, lengths: Value | None = None, hidden: Value | None = None,
    *, direction: str, linear_before_reset: int, activations: Sequence[str] = ("Sigmoid", "Tanh"),
    activation_alpha: Floats = (), activation_beta: Floats = (),
    clip: float | None = None, hidden_size: int | None = None, layout: int = 0,
) -> list[Value]:  # fmt: skip
    net = _Network(x, w, r, bias, lengths, 3, direction, hidden_size, layout, clip)
    functions = net.functions(activations, 2, activation_alpha, activation_beta)
    initial = net.state(hidden, "initial_h")

    def gates(units: Units) -> list[Expr]:
        return [functions[units.direction][0](net.clipped(total)) for total in _totals(units)[:2]]

    def blend(units: Units, keep: Expr, candidate: Expr) -> dict[int, Expr]:
        return {0: (1 - keep) * functions[units.direction][1](net.clipped(candidate)) + keep * units.states[0]}

    if linear_before_reset:

        def cell(units: Units) -> dict[int, Expr]:
            keep, reset = gates(units)
            return blend(units, keep, units.inputs[2] + reset * (units.products[2] + units.parameters[0]))

        outer = t.concat([t.narrow(net.recurrent_bias, 1, 0, 2), net.vectors(None, 1, "")], 1)
        inner = t.narrow(net.recurrent_bias, 1, 2, 1)
        return net.run([Stage(range(3), 0, cell)], net.input_bias + outer, [initial], inner)

    # The last gate multiplies the state after its reset, so it is a stage of its own. Two more states connect them.
    def first(units: Units) -> dict[int, Expr]:
        keep, reset = gates(units)
        return {1: keep, 2: reset * units.states[0]}

    stages = [Stage(range(2), 0, first), Stage(range(2, 3), 2, lambda u: blend(u, u.states[1], *_totals(u)))]
    return net.run(stages, net.input_bias + net.recurrent_bias, [initial, net.state(None), net.state(None)])[:2]


@operator("LSTM", since=7)
def lstm(
    x: Value, w: Value, r: Value, bias: Value | None = None, lengths: Value | None = None,
    hidden: Value | None = None, memory: Value | None = None, peepholes: Value | None = None,
    *, direction: str, input_forget: int, activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh"),
    activation_alpha: Floats = (), activation_beta: Floats = (),
    clip: float | None = None, hidden_size: int | None = None, layout: int = 0,
) -> list[Value]:  # fmt: skip
    net = _Network(x, w, r, bias, lengths, 4, direction, hidden_size, layout, clip)
    functions = net.functions(activations, 3, activation_alpha, activation_beta)

    def cell(units: Units) -> dict[int, Expr]:
        (squash, admit, emit), totals, old = functions[units.direction], _totals(units), units.states[1]

        def gate(number: int, seen: Expr) -> Expr:
            total = totals[number] + units.parameters[number] * seen if units.parameters else totals[number]
            return squash(net.clipped(total))

        # The gates come as input, output, forget and cell.
        written = gate(0, old)
        kept = 1 - written if input_forget else gate(2, old)
        new = units.let(kept * old + written * admit(net.clipped(totals[3])))
        return {0: gate(1, new) * emit(new), 1: new}

    states = [net.state(hidden, "initial_h"), net.state(memory, "initial_c")]
    parameters = None if peepholes is None else net.vectors(peepholes, 3, "P")
    return net.run([Stage(range(4), 0, cell)], net.input_bias + net.recurrent_bias, states, parameters)
