"""Finds the products and embedding tables of a model, and the weights of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ...compiler.frontend.contents import nodes_within
from ...compiler.frontend.opsets import domain_of
from ...compiler.frontend.ordering import describe, subgraphs
from ...runtime.errors import ModelError
from .network import FLOATS, Network

_QUANTIZED_OPERATORS = ("Quantiz", "Dequantiz", "QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QAttention", "QMoE")
_OTHER_PRODUCTS = ("ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Attention", "FusedMatMul", "FusedConv", "MoE")
# With fewer terms in a sum, scales would take about as much room as was saved.
_LEAST_DEPTH = 8


@dataclass(frozen=True)
class Weights:
    """A constant as a matrix [K, N], whose rows meet the input. A filter's K is its channels by its taps."""

    name: str
    graph: int
    is_transposed: bool
    shape: tuple[int, int]


@dataclass(frozen=True, eq=False)
class Layer:
    """A MatMul, Gemm or Conv with constant weights, or a Gather of rows, which are the columns of its `weights`.

    `graph` is a place in `graphs_in`, and `dtype` is the ONNX type in which the node computes.
    """

    node: NodeProto
    graph: int
    weights: Weights
    tensor: TensorProto
    dtype: int

    @property
    def is_table(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[2:])

    @property
    def groups(self) -> int:
        return int(self.attribute("group", 1))

    @property
    def channels(self) -> int:
        """Of its input."""
        return self.weights.shape[0] // math.prod(self.kernel) * self.groups

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    def attribute(self, name: str, default: Any) -> Any:
        return _attribute(self.node, name, default)

    def matrix(self, network: Network) -> np.ndarray:
        """In the type that the file has."""
        array = network.array(self.tensor)
        return array.reshape(len(array), -1).T if self.weights.is_transposed else array

    def by_channel(self, network: Network) -> np.ndarray:
        """The weights in float32, as [channels, taps, features of the channel's group]."""
        depth, columns = self.weights.shape
        by_group = self.matrix(network).reshape(depth, self.groups, -1).swapaxes(0, 1)
        return by_group.astype(np.float32, order="C").reshape(self.channels, -1, columns // self.groups)


@dataclass(frozen=True)
class FloatLayer:
    name: str
    reason: str


@dataclass(frozen=True)
class _Constant:
    """A tensor of the file, after any casts and transposes."""

    name: str
    graph: int
    tensor: TensorProto
    dtype: int
    is_transposed: bool = False


def refuse_quantized(network: Network) -> None:
    for node in nodes_within(network.model.graph.node):
        if any(word in node.op_type for word in _QUANTIZED_OPERATORS):
            raise ModelError(f"the model is already quantized, as {describe(node)} shows; start from its float version")


def find_layers(network: Network) -> tuple[list[Layer], list[FloatLayer]]:
    """Those that can be quantized, and the products that cannot."""
    found = list(_layers_in(network.model.graph, {}, itertools.count()))
    layers = [x for x in found if isinstance(x, Layer)]
    left = [x for x in found if isinstance(x, FloatLayer)]
    if not layers:
        example = f" ({left[0].name}: {left[0].reason})" if left else ""
        raise ModelError(f"the model has no MatMul, Gemm, Conv or embedding table that can be quantized{example}")
    return [_tied(network, layer, layers) if layer.is_table else layer for layer in layers], left


def _layers_in(
    graph: GraphProto, outer: Mapping[str, _Constant], numbers: Iterator[int]
) -> Iterator[Layer | FloatLayer]:
    number = next(numbers)
    constants = {name: constant for name, constant in outer.items() if all(x.name != name for x in graph.input)}
    constants |= {x.name: _Constant(x.name, number, x, x.data_type) for x in graph.initializer}
    for node in graph.node:
        if constant := _constant_made_by(node, number, constants):
            constants[node.output[0]] = constant
        elif layer := _layer_of(node, number, constants):
            yield layer
        for inner in subgraphs(node):
            yield from _layers_in(inner, constants, numbers)


def _constant_made_by(node: NodeProto, graph: int, constants: Mapping[str, _Constant]) -> _Constant | None:
    if domain_of(node):
        return None
    if node.op_type == "Constant" and (tensor := _attribute(node, "value", None)) is not None:
        return _Constant(node.output[0], graph, tensor, tensor.data_type)
    source = constants.get(node.input[0]) if node.input else None
    if source is None or node.op_type == "Identity":
        return source
    if node.op_type == "Cast" and source.dtype in FLOATS:
        return replace(source, dtype=_attribute(node, "to", 0))
    if node.op_type == "Transpose" and len(source.tensor.dims) == 2 and _attribute(node, "perm", [1, 0]) == [1, 0]:
        return replace(source, is_transposed=not source.is_transposed)
    return None


def _layer_of(node: NodeProto, graph: int, constants: Mapping[str, _Constant]) -> Layer | FloatLayer | None:
    if node.op_type in _OTHER_PRODUCTS:
        return FloatLayer(describe(node), "there is no quantized form of this operator")
    if domain_of(node) or node.op_type not in ("MatMul", "Gemm", "Conv", "Gather") or len(node.input) < 2:
        return None
    is_table = node.op_type == "Gather"
    constant = constants.get(node.input[0 if is_table else 1])
    if reason := _obstacle(node, constant):
        return None if is_table else FloatLayer(describe(node), reason)
    assert constant
    features_come_first = node.op_type in ("Conv", "Gather") or bool(_attribute(node, "transB", 0))
    is_transposed = features_come_first != constant.is_transposed
    first, *others = constant.tensor.dims
    depth, columns = (math.prod(others), first) if is_transposed else (first, math.prod(others))
    if depth < _LEAST_DEPTH or not columns:
        return None if is_table else FloatLayer(describe(node), "it is too small to gain anything")
    weights = Weights(constant.name, constant.graph, is_transposed, (depth, columns))
    return Layer(node, graph, weights, constant.tensor, constant.dtype)


def _obstacle(node: NodeProto, constant: _Constant | None) -> str | None:
    if constant is None:
        return "its right operand is not a constant"
    if constant.dtype not in FLOATS:
        return "its weights are not float32, float16 or bfloat16"
    if node.op_type == "Conv":
        return None
    if len(constant.tensor.dims) != 2:
        return "its weights are not one matrix"
    if _attribute(node, "transA", 0) or _attribute(node, "axis", 0):
        return "its left operand is transposed"
    return None


def _tied(network: Network, table: Layer, layers: list[Layer]) -> Layer:
    """Some exporters store a tied head as a transposed copy of the table."""
    for head in layers:
        is_alike = head.weights.shape == table.weights.shape and not (head.is_table or head.is_conv)
        if is_alike and (head.weights == table.weights or np.array_equal(head.matrix(network), table.matrix(network))):
            return replace(table, weights=head.weights, tensor=head.tensor)
    return table


def _attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)
