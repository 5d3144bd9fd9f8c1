"""Custom operators, written in terms of ONNX's own."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from ..compiler.frontend import registry
from ..compiler.frontend.families import import_all
from ..compiler.frontend.opsets import is_supported, opsets_of
from ..compiler.frontend.ranks import fixed_ranks
from ..compiler.frontend.schemas import NEWEST_OPSETS, find_schema, type_name
from ..compiler.frontend.scope import Scope
from ..compiler.frontend.weights import TensorReader
from ..compiler.ir import builder
from ..compiler.ir.graph import Value
from ..compiler.ir.tensors import constant
from ..runtime.errors import Error

F = TypeVar("F", bound=Callable[..., Any])
_CUSTOM: set[tuple[str, str]] = set()


def operator(name: str, *, domain: str) -> Callable[[F], F]:
    """A decorator that makes a function the meaning of an operator, in every later compilation of this process.

    Its positional parameters are the node's inputs, and its keyword-only ones the attributes. It runs at compile
    time, on tensors that take Python's arithmetic and the operators of an `opset`, and returns one or a list.
    """
    if not (isinstance(name, str) and isinstance(domain, str)):
        raise Error('an operator needs a name and a domain, as in @tensorkiln.operator("Snake", domain="com.example")')
    domain = "" if domain == "ai.onnx" else domain
    if find_schema(domain, name, 1) and is_supported(domain, name, NEWEST_OPSETS[domain]):
        raise Error(f"ONNX defines {name!r} already; give your operator another name or domain")
    import_all()  # The last function to be registered wins.
    _CUSTOM.add((domain, name))
    return registry.operator(name, domain=domain)


def has_custom_operators() -> bool:
    return bool(_CUSTOM)


def opset(version: int, *, domain: str = "") -> Any:
    """The operators of an opset as methods, for use inside a custom operator: `opset(21).Softmax(x, axis=1)`."""
    if not (isinstance(version, int) and version > 0 and isinstance(domain, str)):
        raise Error(f"an opset needs a positive version and the name of a domain, not {version!r} and {domain!r}")
    return _Opset("" if domain == "ai.onnx" else domain, version)


class _Opset:
    def __init__(self, domain: str, version: int) -> None:
        self._domain, self._version = domain, version
        self._opsets = opsets_of([helper.make_opsetid(domain, version)])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if not is_supported(self._domain, name, self._version):
            raise Error(f"opset {self._version} of {self._domain or 'ai.onnx'} has no supported operator {name!r}")
        return lambda *inputs, outputs=1, **attributes: self._call(name, inputs, outputs, attributes)

    def _call(self, name: str, inputs: tuple[Any, ...], outputs: int, attributes: dict[str, Any]) -> Any:
        if not builder.is_building():
            raise Error(f"{name} can be called only inside a function that has the decorator tensorkiln.operator")
        schema = find_schema(self._domain, name, self._version)
        values = {f"in{n}": _operand(inputs, n, schema) for n, x in enumerate(inputs) if x is not None}
        names = ["" if x is None else f"in{n}" for n, x in enumerate(inputs)]
        try:
            encoded = {key: _attribute(key, value, schema) for key, value in attributes.items()}
            node = helper.make_node(name, names, [f"out{n}" for n in range(outputs)], domain=self._domain, **encoded)
        except (TypeError, ValueError) as error:
            raise builder.refusal(f"an attribute of {name} must be known at compile time: {error}") from None
        with builder.on_behalf_of(*(f"{origin}: {name}" for origin in builder.origins())), fixed_ranks():
            results = Scope(TensorReader(), {}, self._opsets, ChainMap(dict(values)), is_expansion=True).node(node)
            if len(results) < outputs:
                raise builder.refusal(f"it has only {len(results)} outputs")
        return results[0] if outputs == 1 else list(results[:outputs])


def _operand(inputs: tuple[Any, ...], position: int, schema: OpSchema | None) -> Value:
    """A Python number takes the type that another input decides for it, and is otherwise an int64 or a float32."""
    x = inputs[position]
    if isinstance(x, Value):
        return x
    array = np.asarray(x)
    if hasattr(x, "dtype") or array.dtype.kind not in "if":
        return constant(array)
    formals = [schema.inputs[min(n, len(schema.inputs) - 1)].type_str for n in range(len(inputs))] if schema else []
    peers = [
        y for y, formal in zip(inputs, formals, strict=False) if isinstance(y, Value) and formal == formals[position]
    ]
    if peers:
        return constant(array, peers[0].dtype)
    return constant(array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64))


def _attribute(name: str, value: Any, schema: OpSchema | None) -> Any:
    if isinstance(value, np.ndarray):
        return numpy_helper.from_array(value)
    if schema and name in schema.attributes and type_name(schema.attributes[name]).startswith("FLOAT"):
        return np.asarray(value, float).tolist()
    return value
