"""Activation functions."""

from __future__ import annotations

import math

from ...ir.arithmetic import clip, erf, exp, expm1, log1p, maximum, tanh, where
from ...ir.graph import Value
from ..registry import operator
from .operands import require_one_of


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
