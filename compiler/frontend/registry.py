"""The operators that can be compiled, and how an ONNX node becomes a call of one.

An operator is a function from values to a value, or to a list of them:

- Its positional parameters are the node's inputs, with None for an optional one that is left out.
- Its keyword parameters are the attributes. Defaults come from ONNX's schema. Where ONNX has none, as for
  com.microsoft, the function's own signature gives the defaults and the types.
- An attribute that a later opset made an input arrives as a constant, in the parameter of that name.
- A keyword parameter `outputs` gets the number of the node's outputs, and one named `rebuild` a `Rebuild`.
- It sees strings only if it was registered for them, or is listed by `moves_strings`: they are addresses, and
  arithmetic on one would make a wild one.
"""

from __future__ import annotations

import inspect
import typing
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, TypeVar

import numpy as np
from onnx.defs import OpSchema

from ..ir.builder import refusal
from ..ir.graph import Value
from ..ir.lazy import cached_property
from ..ir.tensors import constant
from ..ir.types import TensorType
from .families import import_all, import_for
from .schemas import plain_attribute, spelling, type_name

F = TypeVar("F", bound=Callable[..., Any])
_OPERATORS: dict[tuple[str, str], list[Operator]] = defaultdict(list)
_ABOUT_NODE = "outputs", "rebuild"
# In opset 1, which inputs an engine may overwrite.
_HINT = "consumed_inputs"
_STRING_MOVERS: dict[str, dict[str, object]] = {}


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    for_strings: bool

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        try:
            return typing.get_type_hints(self.function)
        except (TypeError, NameError):  # A partial has none, and a custom operator's may name anything.
            return {}

    def accepts_strings(self, name: str, attributes: dict[str, Any]) -> bool:
        needs = _STRING_MOVERS.get(name)
        return self.for_strings or (needs is not None and all(attributes.get(key, x) == x for key, x in needs.items()))

    def call(
        self, schema: OpSchema | None, inputs: list[Value | None], attributes: dict[str, Any], **about_node: object
    ) -> list[Value]:
        """The node has been checked against its schema, if it has one."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if schema:
            arguments = self._from_schema(schema, attributes)
        else:
            inputs, arguments = self._own_inputs(inputs), self._own_attributes(attributes)
        arguments |= {name: value for name, value in about_node.items() if name in self._parameters}
        results = self.function(*inputs, **arguments)
        results = list(results) if isinstance(results, list | tuple) else [results]
        if strays := [result for result in results if not isinstance(result, Value | None)]:
            raise refusal(f"its function must return tensors, not {type(strays[0]).__name__}")
        return results

    def _from_schema(self, schema: OpSchema, attributes: dict[str, Any]) -> dict[str, Any]:
        arguments = {}
        for name, declared in schema.attributes.items():
            default = plain_attribute(declared.default_value) if declared.default_value.type else None
            value, parameter = attributes.get(name, default), self._parameters.get(name)
            if parameter is None:
                if name != _HINT and (isinstance(value, np.ndarray) or value != default):
                    raise refusal(f"the attribute {name}={value!r} is not supported")
            elif value is not None:
                is_input = parameter.kind is not parameter.KEYWORD_ONLY
                dtype = np.float32 if type_name(declared).startswith("FLOAT") else np.int64
                arguments[name] = constant(np.array(value, dtype)) if is_input else value
        return arguments

    def _own_inputs(self, inputs: list[Value | None]) -> list[Value | None]:
        parameters = self._parameters.values()
        named = [x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        if len(inputs) > len(named) and not any(x.kind is x.VAR_POSITIONAL for x in parameters):
            raise refusal(f"it cannot take {len(inputs)} inputs")
        inputs = inputs + [None for x in named[len(inputs) :] if x.default is x.empty]
        for parameter, value in zip(named, inputs, strict=False):
            allowed = typing.get_args(self._annotations.get(parameter.name))
            if value is None and parameter.default is not None and NoneType not in allowed:
                raise refusal(f"its input {parameter.name} is missing")
        if strays := [x for x in inputs if x is not None and not isinstance(x.type, TensorType)]:
            raise refusal(f"it cannot take a {spelling(strays[0].type)}")
        return inputs

    def _own_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        parameters = self._parameters.values()
        known = {x.name: x for x in parameters if x.kind is x.KEYWORD_ONLY and x.name not in _ABOUT_NODE}
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
        for name, value in attributes.items():
            if name not in known and not takes_any:
                raise refusal(f"the attribute {name!r} is not supported")
            if not _is_a(value, self._annotations.get(name, Any)):
                raise refusal(f"the attribute {name!r} cannot be {type(value).__name__}")
        if missing := [name for name, x in known.items() if x.default is x.empty and name not in attributes]:
            raise refusal(f"the attribute {missing[0]!r} is missing")
        return dict(attributes)


def _is_a(value: object, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        return any(_is_a(value, part) for part in parts)
    if origin in (list, Sequence):
        return isinstance(value, list) and all(_is_a(item, parts[0]) for item in value)
    if annotation is Any or not isinstance(annotation, type):
        return True
    return isinstance(value, annotation) or (annotation in (float, bool) and isinstance(value, int))


def operator(*names: str, since: int = 1, domain: str = "", for_strings: bool = False) -> Callable[[F], F]:
    """Registers a function for these operators, from the opset `since` until one that has another function.

    One that is `for_strings` gets the nodes with an input of strings, and the others if no other function does.
    """

    def register(function: F) -> F:
        for name in names:
            _OPERATORS[domain, name].append(Operator(function, since, for_strings))
        return function

    return register


def moves_strings(*names: str, **attributes: object) -> None:
    """These operators only move elements about, provided that their attributes have these values."""
    _STRING_MOVERS.update(dict.fromkeys(names, attributes))


def find_operator(domain: str, name: str, opset: int, has_strings: bool = False) -> Operator | None:
    import_for(domain, name, opset, has_strings)
    candidates = [candidate for candidate in _OPERATORS.get((domain, name), []) if candidate.since <= opset]
    return max(reversed(candidates), key=lambda x: (x.for_strings == has_strings, x.since), default=None)


def registered() -> dict[tuple[str, str], list[Operator]]:
    """By domain and name."""
    import_all()
    return dict(_OPERATORS)
