"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...ir.arithmetic import clip, erf, exp, expm1, log1p, maximum, minimum, tanh, where
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.tensors import cast
from ..registry import operator
from .operands import require_one_of, require_shape, widened


@operator("Relu")
def relu(x: Value) -> Value:
    return maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, x * alpha, x)


@operator("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@operator("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, expm1(x) * alpha, x)


@operator("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return elu(x, alpha=alpha) * gamma


@operator("Sigmoid")
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@operator("Softplus")
def softplus(x: Value) -> Value:
    # Split at 0, so that exp cannot overflow.
    return maximum(x, 0) + log1p(exp(-abs(x)))


@operator("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@operator("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    require_one_of("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@operator("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    return where(x < 0, expm1(x / alpha) * alpha, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float) -> Value:
    return where(x > alpha, x, 0)


@operator("Shrink")
def shrink(x: Value, *, bias: float, lambd: float) -> Value:
    wide = cast(x, x.dtype.compute if x.dtype in FLOATS else DType.f64)
    return cast(where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)), x.dtype)


@operator("Mish")
@widened
def mish(x: Value) -> Value:
    # tanh(softplus(x)) from one exponential. It has reached 1 long before that overflows.
    grown = exp(minimum(x, 20))
    excess = grown * (grown + 2)
    return x * (excess / (excess + 2))


@operator("Swish")
def swish(x: Value, *, alpha: float) -> Value:
    return x * sigmoid(x * alpha)


@operator("SwiGLU")
def swish_gate(gate: Value, x: Value, *, alpha: float) -> Value:
    return swish(gate, alpha=alpha) * require_shape(x, gate.shape, "B")


@operator("GeGLU")
def gelu_gate(gate: Value, x: Value, *, approximate: str) -> Value:
    wide = gate.dtype.compute
    result = gelu(cast(gate, wide), approximate=approximate) * cast(require_shape(x, gate.shape, "B"), wide)
    return cast(result, gate.dtype)


# Those that an attribute can name, in lower case, each with the defaults of its parameters.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (relu, {}),
    "tanh": (tanh, {}),
    "sigmoid": (sigmoid, {}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (thresholded_relu, {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, {"alpha": 1, "beta": 1}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (elu, {"alpha": 1}),
    "softsign": (softsign, {}),
    "softplus": (softplus, {}),
}
