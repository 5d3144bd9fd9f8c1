"""Brings a model up to the opset that its quantized operators need."""

from __future__ import annotations

from onnx import TensorProto, ValueInfoProto, helper, shape_inference, version_converter

from ...compiler.frontend.importer import import_model
from ...compiler.frontend.opsets import domain_of, opsets_of
from ...runtime.errors import ModelError
from .network import Network, graphs_in, set_all

# Where DequantizeLinear gained scales by channel, and then blocks, int4 and scales of half precision.
BY_CHANNEL, IN_BLOCKS = 13, 21
_FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4
_FIRST_OPSET_WITH_SOFTMAX_BY_AXIS = 13


def raise_opset(network: Network, opset: int) -> None:
    model = network.model
    present = opsets_of(model.opset_import)[""]
    if present < opset:
        _convert(network, present, opset)
    if model.ir_version < _FIRST_IR_WITH_CONSTANT_INITIALIZERS:
        weights = {tensor.name for tensor in model.graph.initializer}
        set_all(model.graph.input, [value for value in model.graph.input if value.name not in weights])
    standard = helper.make_opsetid("", max(present, opset))
    set_all(model.opset_import, [standard, *(entry for entry in model.opset_import if domain_of(entry))])
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([standard]))


def _convert(network: Network, present: int, opset: int) -> None:
    """Only nodes and initializers are taken from ONNX's converter, which rewrites declarations and loses metadata."""
    graph = network.model.graph
    stubs = [tensor for tensor in graph.initializer if tensor.data_location == TensorProto.EXTERNAL]
    apart = {stub.name for stub in stubs}
    bare = network.copy().model
    set_all(bare.graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in apart])
    set_all(bare.graph.input, [value for value in graph.input if value.name not in apart])
    bare.graph.input.extend(helper.make_tensor_value_info(stub.name, stub.data_type, stub.dims) for stub in stubs)
    bare.graph.value_info.extend(_softmax_inputs(network) if present < _FIRST_OPSET_WITH_SOFTMAX_BY_AXIS else ())
    try:
        converted = version_converter.convert_version(bare, opset).graph
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        raise ModelError(
            f"quantizing needs opset {opset}, and ONNX cannot convert this model from opset {present} ({cause}); "
            f"export it for opset {opset}"
        ) from None
    set_all(graph.node, converted.node)
    set_all(graph.initializer, [*converted.initializer, *stubs])
    for inner in graphs_in(graph)[1:]:
        inner.ClearField("value_info")  # The converter's guesses.


def _softmax_inputs(network: Network) -> list[ValueInfoProto]:
    """Where ONNX cannot infer the rank, its converter flattens the input, and no engine then sees an attention."""
    names = {node.input[0] for node in network.model.graph.node if node.op_type in ("Softmax", "LogSoftmax")}
    ports = import_model(network.bundle(), {}, outputs=sorted(names)).signature.outputs if names else ()
    return [helper.make_tensor_value_info(x.name, x.dtype_code, [None] * len(x.dims)) for x in ports if x.dims]
