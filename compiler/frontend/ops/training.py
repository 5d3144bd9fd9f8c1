"""Losses, and the optimizers of ai.onnx.preview.training."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ...ir import tensors as t
from ...ir.arithmetic import equal, power, sqrt, where
from ...ir.builder import refusal
from ...ir.dims import Dim, Index
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ..registry import operator
from .normalization import log_softmax
from .operands import if_in_range, position_of, require_one_of, require_rank, require_shape

_TRAINING = "ai.onnx.preview.training"


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value, targets: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> Value:
    require_rank(x, 2)
    require_one_of("reduction", reduction, ("none", "sum", "mean"))
    classes, shape, dtype = x.shape[1], replaced(x.shape, 1), x.dtype.compute
    targets = require_shape(t.cast(targets, DType.i64), shape, "its targets")

    def at_targets(source: Value, place: Callable[[Index, Dim], Index]) -> Value:
        def element(index: Index, data: Elements, chosen: Elements) -> Expr:
            value = if_in_range(chosen[index], classes, data[place(index, position_of(chosen[index], classes))])
            return value if ignore_index is None else when(~equal(chosen[index], ignore_index), value, 0)

        return t.generate(dtype, shape, element, source, targets)

    weights = t.full([classes], 1, dtype) if weights is None else require_shape(weights, [classes], "its weights")
    shares = at_targets(weights, lambda _, target: (target,))
    losses = -at_targets(x, lambda index, target: (index[0], target, *index[1:])) * shares
    if reduction != "none":
        losses, shares = (t.reshape(t.reduce("add", part, range(part.rank)), ()) for part in (losses, shares))
    return t.cast(losses / shares if reduction == "mean" else losses, x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Value, labels: Value, weights: Value | None = None, *, reduction: str, ignore_index: int | None = None
) -> list[Value]:
    require_rank(x, 2)
    logs = log_softmax(t.cast(x, x.dtype.compute), [1])
    loss = negative_log_likelihood(logs, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return [t.cast(loss, x.dtype), t.cast(logs, x.dtype)]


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
