"""Softmax and the normalizations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import tensors as t
from ...ir.arithmetic import exp, log, sqrt
from ...ir.dtypes import DType
from ...ir.graph import Value
from ..reading import element_type
from ..registry import operator
from .operands import axis_in, require_rank


def softmax(x: Value, axes: Sequence[int]) -> Value:
    weights = exp(x - t.reduce("max", x, axes))
    return weights * (1 / t.reduce("add", weights, axes))


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = x - t.reduce("max", x, axes)
    return shifted - log(t.reduce("add", exp(shifted), axes))


def _register(name: str, normalise: Callable[[Value, Sequence[int]], Value]) -> None:
    @operator(name)
    def from_axis_on(x: Value, *, axis: int) -> Value:
        return t.cast(normalise(t.cast(x, x.dtype.compute), range(axis_in(axis, x.rank), x.rank)), x.dtype)

    @operator(name, since=13)
    def along_axis(x: Value, *, axis: int) -> Value:
        return t.cast(normalise(t.cast(x, x.dtype.compute), [axis_in(axis, x.rank)]), x.dtype)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean and the inverse deviation. Two passes, so that a large mean does not swamp the variance."""
    wide = t.cast(x, x.dtype.compute)
    mean = t.mean(wide, axes)
    centred = wide - mean
    inverse = 1 / sqrt(t.mean(centred * centred, axes) + epsilon)
    return t.cast(centred * inverse, x.dtype), mean, inverse


def per_channel(values: Value, x: Value) -> Value:
    """A vector, shaped to broadcast along the channels of `x`."""
    require_rank(x, 2)
    require_rank(values, 1, 1, "a parameter for each channel")
    channels = t.agree(values.shape[0], x.shape[1], "the numbers of parameters and of channels")
    return t.unsqueeze(t.refine(values, [channels]), range(1, x.rank - 1))


@operator("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    result, *statistics = standardise(x, range(axis_in(axis, x.rank), x.rank), epsilon)
    result = result * scale if bias is None else result * scale + bias
    return [result, *(t.cast(value, element_type(stash_type, "stash_type")) for value in statistics)]


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return standardise(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value,
    *, epsilon: float, momentum: float, training_mode: int = 0,
) -> list[Value]:  # fmt: skip
    if x.rank == 1:
        results = batch_normalization(
            t.unsqueeze(x, [1]), scale, bias, mean, variance,
            epsilon=epsilon, momentum=momentum, training_mode=training_mode,
        )  # fmt: skip
        return [t.squeeze(results[0], [1]), *results[1:]]
    dtype, running = DType.f64 if x.dtype is DType.f64 else DType.f32, []
    wide = t.cast(x, dtype)
    gain, shift, centre, spread = (per_channel(t.cast(value, dtype), x) for value in (scale, bias, mean, variance))
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centre = t.mean(wide, axes)
        spread = t.mean((wide - centre) * (wide - centre), axes)
        for old, new in ((mean, centre), (variance, spread)):
            running.append(old * momentum + t.cast(t.reshape(new, old.shape), old.dtype) * (1 - momentum))
    return [t.cast((wide - centre) * (gain / sqrt(spread + epsilon)) + shift, x.dtype), *running]
