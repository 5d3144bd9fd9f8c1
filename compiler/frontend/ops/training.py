"""The operators of ai.onnx.preview.training: Gradient and the optimizers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ...ir import builder
from ...ir import tensors as t
from ...ir.arithmetic import power, sqrt, where
from ...ir.builder import append, refusal
from ...ir.dtypes import FLOATS
from ...ir.graph import Value
from ...ir.primitives import Reshape
from ...ir.types import TensorType
from ...routines.gradients import gradients
from ..registry import operator
from ..subgraph import Rebuild
from .operands import require_one_of

_TRAINING = "ai.onnx.preview.training"


@operator("Gradient", domain=_TRAINING)
def gradient(*inputs: Value, xs: list[str], y: str, zs: Sequence[str] = (), rebuild: Rebuild) -> list[Value]:
    if len(inputs) != len({*xs, *zs}) or len(inputs) != len(xs) + len(zs):
        raise refusal("its xs and zs must have one distinct name for each of its inputs")
    if not all(isinstance(x.type, TensorType) and x.dtype in FLOATS for x in inputs[: len(xs)]):
        raise refusal("its xs must be tensors of floats")
    # Copies, which neither fold nor stand for each other.
    variables = [append(Reshape(x.shape), x).output for x in inputs[: len(xs)]]
    start = len(builder.nodes())
    result = rebuild(dict(zip([*xs, *zs], [*variables, *inputs[len(xs) :]], strict=True)), y)
    if not isinstance(result.type, TensorType) or result.dtype not in FLOATS:
        raise refusal(f"its y must be a tensor of floats, not {result.type}")
    return gradients(builder.nodes()[start:], result, variables)


def _optimise(
    rate: Value, step: Value, tensors: Sequence[Value], kinds: int, update: Callable[..., list[Value]]
) -> list[Value]:
    """`tensors` are all the weights, then all the gradients, and so on for each kind of state. So are the results."""
    count, rest = divmod(len(tensors), kinds)
    if rest or any(x.dtype not in FLOATS for x in tensors):
        raise refusal(f"it needs {kinds} floating-point tensors for each that it updates")
    groups = [tensors[number::count] for number in range(count)]
    updated = [update(*(t.cast(t.reshape(x, ()), group[0].dtype) for x in (rate, step)), *group) for group in groups]
    return list(itertools.chain(*zip(*updated, strict=True)))


@operator("Adagrad", domain=_TRAINING)
def adagrad(
    rate: Value, step: Value, *tensors: Value, decay_factor: float, epsilon: float, norm_coefficient: float
) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        gradient += norm_coefficient * x
        squares += gradient * gradient
        return [x - rate / (1 + step * decay_factor) * gradient / (sqrt(squares) + epsilon), squares]

    return _optimise(rate, step, tensors, 3, update)


@operator("Momentum", domain=_TRAINING)
def momentum(
    rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    require_one_of("mode", mode, ("standard", "nesterov"))

    def update(rate: Value, step: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + where(step > 0, beta * gradient, gradient)
        return [x - rate * (velocity if mode == "standard" else gradient + alpha * velocity), velocity]

    return _optimise(rate, step, tensors, 3, update)


@operator("Adam", domain=_TRAINING)
def adam(
    rate: Value, step: Value, *tensors: Value,
    alpha: float, beta: float, epsilon: float, norm_coefficient: float, norm_coefficient_post: float,
) -> list[Value]:  # fmt: skip
    def update(rate: Value, step: Value, x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        gradient += norm_coefficient * x
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        first, second = (1 - power(t.scalar(decay, x.dtype), step) for decay in (alpha, beta))
        rate = where(step > 0, rate * sqrt(second) / first, rate)
        return [(1 - norm_coefficient_post) * (x - rate * mean / (sqrt(squares) + epsilon)), mean, squares]

    return _optimise(rate, step, tensors, 4, update)
