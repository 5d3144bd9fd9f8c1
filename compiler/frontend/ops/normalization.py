"""Softmax and the normalizations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, exp, log, log1p, sqrt, where
from ...ir.builder import check, refusal
from ...ir.dims import Index
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.indexing import replaced
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ..registry import operator
from ..weights import element_type
from .axes import regroup
from .operands import axes_in, axis_in, require_one_of, require_rank, require_shape
from .reductions import position_of_extreme


def softmax(x: Value, axes: Sequence[int]) -> Value:
    weights = exp(x - t.reduce("max", x, axes))
    return weights * (1 / t.reduce("add", weights, axes))


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = x - t.reduce("max", x, axes)
    # The peak's own 1 stays out of the sum, where it would swamp the small terms that decide the peak's result.
    ties = t.reduce("add", t.cast(equal(shifted, 0), x.dtype), axes)
    return shifted - log1p(t.reduce("add", where(equal(shifted, 0), 0, exp(shifted)), axes) + (ties - 1))


def hardmax(x: Value, axes: Sequence[int]) -> Value:
    """The axes are adjacent."""
    rows = regroup(x, (*x.shape[: axes[0]], d.product(x.shape[axis] for axis in axes), *x.shape[axes[-1] + 1 :]))
    is_first_peak = equal(position_of_extreme("max", rows, axes[0]), t.iota(rows.shape, axes[0]))
    return regroup(t.cast(is_first_peak, x.dtype), x.shape)


def _register(name: str, normalise: Callable[[Value, Sequence[int]], Value]) -> None:
    @operator(name)
    def from_axis_on(x: Value, *, axis: int) -> Value:
        return t.cast(normalise(t.cast(x, x.dtype.compute), range(axis_in(axis, x.rank), x.rank)), x.dtype)

    @operator(name, since=13)
    def along_axis(x: Value, *, axis: int) -> Value:
        return t.cast(normalise(t.cast(x, x.dtype.compute), [axis_in(axis, x.rank)]), x.dtype)


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", hardmax)


def inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return 1 / sqrt(t.mean(x * x, axes) + epsilon)


def standardise(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean and the inverse deviation. Two passes, so that a large mean does not swamp the variance."""
    wide = t.cast(x, x.dtype.compute)
    mean = t.mean(wide, axes)
    centred = wide - mean
    inverse = inverse_rms(centred, axes, epsilon)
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
    result, *statistics = standardise(t.cast(x, x.dtype.compute), range(axis_in(axis, x.rank), x.rank), epsilon)
    # Before opset 17, ONNX Runtime's optimiser takes in the Casts around it, and the scale has the result's type.
    result = t.cast(result, scale.dtype)
    result = result * scale if bias is None else result * scale + bias
    return [result, *(t.cast(value, element_type(stash_type, "stash_type")) for value in statistics)]


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return standardise(x, range(2, x.rank), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value,
    *, epsilon: float, momentum: float, training_mode: int = 0, spatial: int = 1,
) -> list[Value]:  # fmt: skip
    # MXNet wrote spatial=0 with one parameter for each channel, so only their rank tells.
    if not spatial and scale.rank > 1:
        require_rank(x, 2)
        features = d.product(x.shape[1:])
        flat = (
            regroup(require_shape(y, x.shape[1:], "a parameter"), [features]) for y in (scale, bias, mean, variance)
        )
        (rows,) = batch_normalization(regroup(x, (x.shape[0], features)), *flat, epsilon=epsilon, momentum=momentum)
        return [regroup(rows, x.shape)]
    if x.rank == 1:
        results = batch_normalization(
            t.unsqueeze(x, [1]), scale, bias, mean, variance,
            epsilon=epsilon, momentum=momentum, training_mode=training_mode,
        )  # fmt: skip
        return [t.squeeze(results[0], [1]), *results[1:]]
    dtype = DType.f64 if x.dtype is DType.f64 else DType.f32
    wide, running = t.cast(x, dtype), []
    gain, shift, centre, spread = (per_channel(t.cast(value, dtype), x) for value in (scale, bias, mean, variance))
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centre = t.mean(wide, axes)
        spread = t.mean((wide - centre) * (wide - centre), axes)
        for old, new in ((mean, centre), (variance, spread)):
            running.append(old * momentum + t.cast(t.reshape(new, old.shape), old.dtype) * (1 - momentum))
    return [t.cast((wide - centre) * (gain / sqrt(spread + epsilon)) + shift, x.dtype), *running]


@operator("RMSNormalization")
def rms_normalization(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    wide = _stashed(x, stash_type)
    result = wide * inverse_rms(wide, range(axis_in(axis, x.rank), x.rank), epsilon)
    return t.cast(result, scale.dtype) * scale


def _stashed(x: Value, stash_type: int) -> Value:
    """In at least the precision that the attribute asks for."""
    return t.cast(x, DType.f64 if element_type(stash_type, "stash_type") is DType.f64 else x.dtype.compute)


def _in_groups(x: Value, groups: int) -> Value:
    require_rank(x, 2)
    divides = d.less(0, groups) * d.equal(x.shape[1] % groups, 0)
    check(divides, f"its {{}} channels do not divide into {groups} groups", x.shape[1])
    return regroup(x, replaced(x.shape, 1, groups, x.shape[1] // groups))


@operator("GroupNormalization", since=18)
def normalization_by_group(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float) -> Value:
    return regroup(instance_normalization(_in_groups(x, num_groups), scale, bias, epsilon=epsilon), x.shape)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int
) -> Value:
    grouped = _in_groups(_stashed(x, stash_type), num_groups)
    gain, shift = (regroup(per_channel(y, x), (*grouped.shape[1:3], *[1] * (x.rank - 2))) for y in (scale, bias))
    return regroup(t.cast(standardise(grouped, range(2, grouped.rank), epsilon)[0], x.dtype) * gain + shift, x.shape)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    wide, chosen = t.cast(x, x.dtype.compute), axes_in(axes or range(x.rank), x.rank)
    centred = wide - t.mean(wide, chosen)
    return t.cast(centred / (sqrt(t.mean(centred * centred, chosen)) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    require_one_of("p", p, (1, 2))
    wide, axes = t.cast(x, x.dtype.compute), [axis_in(axis, x.rank)]
    # Scaled first, so that the sum neither overflows nor vanishes.
    peak = t.reduce("max", abs(wide), axes)
    scaled = wide / where((peak > 0) & (peak < math.inf), peak, 1)
    norm = t.reduce("add", abs(scaled), axes) if p == 1 else sqrt(t.reduce("add", scaled * scaled, axes))
    return t.cast(scaled / where(equal(norm, 0), 1, norm), x.dtype)


@operator("LRN")
def local_response_normalization(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    require_rank(x, 2)
    if size < 1:
        raise refusal(f"its size must be positive, not {size}")

    def square(index: Index, data: Elements) -> Expr:
        channel = index[1] + index[-1] - (size - 1) // 2
        value = when(d.within(channel, x.shape[1]), data[replaced(index[:-1], 1, channel)], 0)
        return value * value

    sums = regroup(t.reduce("add", t.generate(x.dtype.compute, (*x.shape, size), square, x), [x.rank]), x.shape)
    return t.cast(t.cast(x, sums.dtype) * exp(-beta * log(bias + alpha / size * sums)), x.dtype)
