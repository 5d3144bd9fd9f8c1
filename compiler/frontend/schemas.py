"""What ONNX's own definitions say of an operator: its inputs, its attributes, and its body if it is a function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, TypeProto, helper
from onnx.defs import OpSchema

from ..ir.builder import refusal
from ..ir.dtypes import DType
from ..ir.graph import Value
from ..ir.types import MapType, OptionalType, SequenceType, TensorType, Type

NEWEST_OPSETS: dict[str, int] = {domain: span[1] for domain, span in onnx.defs.C.schema_version_map().items()}


@cache
def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    """A later opset's, if need be: ONNX Runtime had operators such as LayerNormalization before ONNX did."""
    versions = range(max(opset, 1), NEWEST_OPSETS.get(domain, 0) + 1)
    return next((onnx.defs.get_schema(name, v, domain) for v in versions if onnx.defs.has(name, v, domain)), None)


def plain_attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def type_name(declared: Any) -> str:
    return str(declared.type.name)


def check_attributes(schema: OpSchema, attributes: Mapping[str, AttributeProto]) -> None:
    known = schema.attributes
    for name, attribute in attributes.items():
        if name not in known:
            raise refusal(f"it has no attribute {name!r} in opset {schema.since_version}")
        if AttributeProto.AttributeType.Name(attribute.type) != type_name(known[name]):
            raise refusal(f"the attribute {name!r} must have the type {type_name(known[name])}")
    if missing := [name for name, declared in known.items() if declared.required and name not in attributes]:
        raise refusal(f"the attribute {missing[0]!r} is missing")


def check_inputs(schema: OpSchema, inputs: Sequence[Value | None]) -> None:
    if len(inputs) < schema.min_input or any(value is not None for value in inputs[schema.max_input :]):
        raise refusal(f"it cannot take {len(inputs)} inputs")
    formals, text_by_parameter = schema.inputs, dict[str, bool]()
    for position, value in enumerate(inputs[: schema.max_input]):
        formal = formals[min(position, len(formals) - 1)]
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise refusal(f"its input {formal.name} is missing")
        elif not _admits(formal, value.type):
            raise refusal(f"its input {formal.name} cannot be a {spelling(value.type)}")
        elif formal.is_homogeneous:
            is_text = value.dtype is DType.string
            if text_by_parameter.setdefault(formal.type_str, is_text) != is_text:
                raise refusal("it cannot mix strings with numbers")


def _admits(formal: OpSchema.FormalParameter, type: Type) -> bool:
    if formal.is_homogeneous:
        return spelling(type) in formal.types
    # Of a mixed list, such as a loop's state, only the container counts: the operator judges the elements.
    container = spelling(type).partition("(")[0]
    return any(name.startswith(container) for name in formal.types)


def takes_optionals(schema: OpSchema | None) -> bool:
    return schema is not None and any(name.startswith("optional") for x in schema.inputs for name in x.types)


def _name(dtype: DType) -> str:
    return TensorProto.DataType.Name(dtype.value).lower()


def spelling(type: Type) -> str:
    if isinstance(type, OptionalType):
        return f"optional({spelling(type.content)})"
    tensor = f"tensor({_name(type.dtype)})"
    if isinstance(type, MapType):
        return f"seq(map({_name(type.key)},{tensor}))" if type.per_row else f"map({_name(type.key)},{tensor})"
    return f"seq({tensor})" if isinstance(type, SequenceType) else tensor


def has_body(schema: OpSchema | None) -> bool:
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(schema: OpSchema, opset: int, node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto:
    """With the defaults of the attributes. It may depend on the node, whose attributes refer to no others."""
    definition: Any = schema
    plain, dependent = definition.function_opset_versions, definition.context_dependent_function_opset_versions
    version = max((v for v in plain + dependent if v <= opset), default=min(plain + dependent))
    if version in plain:
        encoded = definition.get_function_with_opset_version(version)
    else:
        types = [_type_proto(value).SerializeToString() for value in inputs]
        try:
            encoded = definition.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except Exception as error:  # Its C++ raises several kinds.
            raise refusal(f"ONNX does not define it for these inputs and attributes: {error}") from None
    function = FunctionProto.FromString(encoded)
    if not function.node:
        raise refusal("ONNX does not define it for these inputs and attributes")
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.type)
    return function


def _type_proto(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    if isinstance(value.type, TensorType):
        return helper.make_tensor_type_proto(value.dtype, [extent.value for extent in value.shape])
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(value.dtype, None))
