"""Stores large activations as bfloat16, which halves their traffic, and which products then read in place.

The sums of a transformer's residual stream stay float32: they are many, and small beside its products.
"""

from __future__ import annotations

from dataclasses import replace

from ..ir.dtypes import DType
from ..ir.fused import Fused, Step
from ..ir.graph import Node, Region, Value
from ..ir.halves import Narrow
from ..ir.primitives import Cast, Constant, Conv, MatMul, Pool
from ..ir.substitution import TYPICAL_SIDE, estimate
from ..ir.types import TensorType

# Less than this stays in the second cache anyway.
_MIN_BYTES = 128 << 10


def narrow_activations(graph: Region) -> None:
    for node in [node for node in graph.walk() if type(node.primitive) is Fused and _is_worthwhile(node.output)]:
        _round_result(node)
        for user in dict.fromkeys(node.output.uses):
            _widen_operand(user, node.output)


def _anchor(node: Node | None) -> Step | None:
    return node.primitive.anchor if node and type(node.primitive) is Fused else None


def _is_worthwhile(value: Value) -> bool:
    if value.dtype is not DType.f32 or not value.uses:
        return False
    if all(map(_slides_a_window, [value.node, *value.uses])):
        return estimate(value.tensor.bytes // value.shape[0], TYPICAL_SIDE) >= _MIN_BYTES
    return estimate(value.tensor.bytes) >= _MIN_BYTES and all(_only_multiplies(user, value) for user in value.uses)


def _slides_a_window(node: Node | None) -> bool:
    anchor = _anchor(node)
    return anchor is not None and isinstance(anchor.primitive, Conv | Pool)


def _only_multiplies(user: Node, value: Value) -> bool:
    """Whether it is just the left operand of a product with weights of floats."""
    anchor, number = _anchor(user), user.inputs.index(value)
    if anchor is None or not isinstance(anchor.primitive, MatMul) or anchor.operands[0] != number:
        return False
    assert isinstance(user.primitive, Fused)
    readings = sum(step.operands.count(number) for step in user.primitive.steps)
    return readings == user.inputs.count(value) == 1 and _is_weights(user, anchor.operands[1])


def _is_weights(user: Node, number: int) -> bool:
    assert isinstance(user.primitive, Fused)
    if number < len(user.inputs):
        return user.inputs[number].made_by(Constant) is not None
    step = user.primitive.steps[number - len(user.inputs)]
    return isinstance(step.primitive, Cast) and _is_weights(user, step.operands[0])


def _round_result(node: Node) -> None:
    fused, type = node.primitive, TensorType(DType.bf16, node.output.shape)
    assert isinstance(fused, Fused)
    last = len(node.inputs) + len(fused.steps) - 1
    node.primitive = replace(fused, steps=(*fused.steps, Step(Narrow(DType.bf16), (last,), type)))
    node.output.type = type


def _widen_operand(user: Node, value: Value) -> None:
    """By a new first step."""
    fused, first = user.primitive, len(user.inputs)
    assert isinstance(fused, Fused)
    numbers = [first if x is value else number for number, x in enumerate(user.inputs)]
    numbers += range(first + 1, first + 1 + len(fused.steps))
    widening = Step(Cast(DType.f32), (user.inputs.index(value),), TensorType(DType.f32, value.shape))
    steps = (replace(step, operands=tuple(numbers[n] for n in step.operands)) for step in fused.steps)
    user.primitive = replace(fused, steps=(widening, *steps))
