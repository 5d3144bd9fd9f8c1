"""Gradient, of the training preview."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import builder
from ...ir.builder import append, refusal
from ...ir.dtypes import FLOATS
from ...ir.gradients import gradients
from ...ir.graph import Value
from ...ir.primitives import Reshape
from ...ir.types import TensorType
from ..registry import operator
from ..subgraph import Rebuild


@operator("Gradient", domain="ai.onnx.preview.training")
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
