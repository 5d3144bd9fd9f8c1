"""The operators that can be compiled, and how an ONNX node becomes a call of one.

An operator is a function from values to a value, or to a list of them:

- Its positional parameters are the node's inputs, with None for an optional one that is left out.
- Its keyword parameters are the attributes. Defaults come from ONNX's schema.
- An attribute that a later opset made an input arrives as a constant, in the parameter of that name.
- A keyword parameter `outputs` gets the number of the node's outputs.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto
from onnx.defs import OpSchema

from ..ir.builder import refusal
from ..ir.graph import Value
from ..ir.tensors import constant
from ..ir.types import SequenceType

F = TypeVar("F", bound=Callable[..., Any])
_OPERATORS: dict[tuple[str, str], list[Operator]] = defaultdict(list)


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    def call(
        self, schema: OpSchema, inputs: list[Value | None], attributes: dict[str, Any], outputs: int
    ) -> list[Value]:
        _check_inputs(schema, inputs)
        arguments = self._arguments(schema, attributes)
        if "outputs" in self._parameters:
            arguments["outputs"] = outputs
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        results = self.function(*inputs, **arguments)
        return [results] if isinstance(results, Value) else list(results)

    def _arguments(self, schema: OpSchema, attributes: dict[str, Any]) -> dict[str, Any]:
        arguments = {}
        for name, declared in schema.attributes.items():
            default = plain_attribute(declared.default_value) if declared.default_value.type else None
            value, parameter = attributes.get(name, default), self._parameters.get(name)
            if value is None and declared.required:
                raise refusal(f"the attribute {name!r} is missing")
            if parameter is None:
                if value != default:
                    raise refusal(f"the attribute {name}={value!r} is not supported")
            elif value is not None:
                is_input = parameter.kind is not parameter.KEYWORD_ONLY
                dtype = np.float32 if _type_name(declared).startswith("FLOAT") else np.int64
                arguments[name] = constant(np.array(value, dtype)) if is_input else value
        return arguments


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
    """Registers a function for these operators, from the opset `since` until one that has another function."""

    def register(function: F) -> F:
        for name in names:
            _OPERATORS[domain, name].append(Operator(function, since))
        return function

    return register


@cache
def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    candidates = [candidate for candidate in _OPERATORS.get((domain, name), []) if candidate.since <= opset]
    if not candidates or find_schema(domain, name, opset) is None:
        return None
    return max(candidates, key=lambda candidate: candidate.since)


def plain_attribute(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _type_name(declared: Any) -> str:
    return str(declared.type.name)


def check_attribute(schema: OpSchema, name: str, attribute: AttributeProto) -> None:
    declared = schema.attributes.get(name)
    if declared is None:
        raise refusal(f"it has no attribute {name!r} in opset {schema.since_version}")
    if AttributeProto.AttributeType.Name(attribute.type) != _type_name(declared):
        raise refusal(f"the attribute {name!r} must have the type {_type_name(declared)}")


def _check_inputs(schema: OpSchema, inputs: Sequence[Value | None]) -> None:
    if len(inputs) < schema.min_input or any(value is not None for value in inputs[schema.max_input :]):
        raise refusal(f"it cannot take {len(inputs)} inputs")
    for position, value in enumerate(inputs[: schema.max_input]):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise refusal(f"its input {formal.name} is missing")
        elif _spelling(value) not in formal.types and formal.is_homogeneous:
            raise refusal(f"its input {formal.name} cannot be a {_spelling(value)}")


def _spelling(value: Value) -> str:
    tensor = f"tensor({TensorProto.DataType.Name(value.dtype.value).lower()})"
    return f"seq({tensor})" if isinstance(value.type, SequenceType) else tensor
