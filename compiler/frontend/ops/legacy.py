"""The versions before opset 7 that differ from their successors."""

from __future__ import annotations

from ...ir import tensors as t
from ...ir.builder import refusal
from ...ir.graph import Value
from ..registry import find_operator, operator
from .activations import prelu
from .arithmetic import BINARY_OPS
from .linear import gemm
from .normalization import batch_normalization
from .operands import axis_in, stretched
from .random import dropout_with_numeric_mask
from .reshaping import reshape


def _from_axis(x: Value, axis: int, like: Value) -> Value:
    """Shaped so that its first axis broadcasts along this axis of `like`."""
    if x.tensor.size == 1:
        return x
    if (rank := like.rank - axis_in(axis, like.rank)) < x.rank:
        raise refusal(f"an operand of rank {x.rank} does not fit from axis {axis} of one of rank {like.rank}")
    return t.unsqueeze(x, range(x.rank, rank))


def _register_binary(name: str) -> None:
    modern = find_operator("", name, 7)

    @operator(name)
    def binary(a: Value, b: Value, *, broadcast: int, axis: int | None = None) -> Value:
        assert modern
        if broadcast and axis is not None:
            b = stretched(_from_axis(b, axis, a), a.shape, "B")
        result: Value = modern.function(a, b)
        return result


for _name in BINARY_OPS:
    _register_binary(_name)


@operator("Gemm")
def gemm_with_flag(
    a: Value, b: Value, c: Value, *, alpha: float, beta: float, transA: int, transB: int, broadcast: int
) -> Value:
    del broadcast  # It only permits what is now always allowed.
    return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@operator("PRelu")
def prelu_by_channel(x: Value, slope: Value) -> Value:
    return prelu(x, _from_axis(slope, 1, x) if slope.rank == 1 and x.rank > 1 else slope)


@operator("BatchNormalization")
def batch_normalization_with_flag(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value,
    *, epsilon: float, momentum: float, spatial: int, is_test: int,
) -> list[Value]:  # fmt: skip
    del is_test  # A node that trains has further outputs, which are refused.
    return batch_normalization(x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum, spatial=spatial)


@operator("Dropout")
def dropout_with_flag(x: Value, *, ratio: float, is_test: int) -> list[Value]:
    if ratio and not is_test:
        raise refusal("before opset 7 it cannot train; set is_test=1")
    return dropout_with_numeric_mask(x, ratio=ratio)


@operator("Reshape")
def reshape_by_attribute(x: Value, *, shape: list[int] | None = None) -> Value:
    if shape is None:
        raise refusal("the attribute 'shape' is missing")
    return reshape(x, t.from_scalars(shape, [len(shape)]))
