"""What a trace assumed about the sizes of its inputs. PyTorch's exporter forgets it, so it is put back as checks.

Without them, `if x.shape[0] > 4` would take the example's branch at every size.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper

from ...compiler.frontend.contents import nodes_within
from ...compiler.frontend.ops.requirements import OWN_DOMAIN
from ...runtime.errors import ModelError

# The number of an input, and an axis of it; or None, if the input is an int.
Place = tuple[int, int | None]
# By the name of the class in sympy, or in PyTorch's additions to it.
_FOLDED = {
    **{name: name for name in ("Add", "Mul", "Max", "Min", "And", "Or")},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Div"),
    "Equality": "Equal",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
}
_UNARY = {
    **dict.fromkeys(("floor", "FloorToInt", "TruncToInt"), "Floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "Ceil"),
    **dict.fromkeys(("ToFloat", "Identity"), "Identity"),
    "RoundToInt": "Round",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "Abs": "Abs",
    "Not": "Not",
}


@dataclass(frozen=True)
class Assumptions:
    """`places` say what each symbol of the `conditions` is the size of."""

    places: dict[sympy.Symbol, Place]
    conditions: list[sympy.Basic]

    @staticmethod
    def of(program: torch.export.ExportedProgram) -> Assumptions:
        names = set(program.graph_signature.user_inputs)
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
        places: dict[sympy.Symbol, Place] = {}
        conditions = []
        environment = None
        for place, size in _sizes(x for x in inputs if isinstance(x, torch.Tensor | torch.SymInt)):
            expression = sympy.Integer(size) if isinstance(size, int) else size.node.expr
            if expression.is_Symbol and expression not in places:
                places[expression] = place
                environment = size.node.shape_env
            else:
                places[alias := sympy.Dummy(integer=True)] = place
                conditions.append(sympy.Eq(alias, expression))
        for symbol, limits in program.range_constraints.items():
            # A trace takes every size to be 2 or more, but PyTorch lets 0 and 1 through.
            if limits.lower > 2:
                conditions.append(symbol >= limits.lower)
            if math.isfinite(limits.upper):
                conditions.append(symbol <= limits.upper)
        if environment:
            conditions += (environment.replace(guard.expr) for guard in environment.guards)
        about_inputs = (x for x in conditions if x.free_symbols and x.free_symbols <= places.keys())
        return Assumptions(places, list(dict.fromkeys(about_inputs)))

    def hold_for(self, inputs: Sequence[Any]) -> bool:
        sizes = dict(_sizes(inputs))
        values = {symbol: sympy.Integer(sizes[place]) for symbol, place in self.places.items()}
        return all(condition.xreplace(values) for condition in self.conditions)

    def enforce_in(self, model: ModelProto) -> None:
        """Its outputs then come through a `Require` for each condition that the declared shapes do not state."""
        conditions = [x for x in self.conditions if not _is_a_fixed_size(x)]
        if not conditions:
            return
        graph = model.graph
        writer = _Writer(self.places, [value.name for value in graph.input])
        renamed = {value.name: f"{value.name}/unchecked" for value in graph.output}
        for node in nodes_within(graph.node):
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        for tensor in graph.initializer:
            tensor.name = renamed.get(tensor.name, tensor.name)
        passed = list(renamed.values())
        for number, condition in enumerate(conditions, 1):
            results = [name if number == len(conditions) else f"{name}/checked{number}" for name in renamed]
            writer.require(condition, passed, results)
            passed = results
        graph.node.extend(writer.nodes)
        model.opset_import.append(helper.make_opsetid(OWN_DOMAIN, 1))


def _is_a_fixed_size(condition: sympy.Basic) -> bool:
    return isinstance(condition, sympy.Eq) and bool(condition.lhs.is_Dummy and condition.rhs.is_Integer)


def _sizes(inputs: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    for number, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            yield from (((number, axis), size) for axis, size in enumerate(value.shape))
        else:
            yield (number, None), value


class _Writer:
    """Computes in float64, which holds every size exactly."""

    def __init__(self, places: dict[sympy.Symbol, Place], inputs: Sequence[str]) -> None:
        self.nodes: list[NodeProto] = []
        self._places = {symbol: (inputs[number], axis) for symbol, (number, axis) in places.items()}

    def require(self, condition: sympy.Basic, passed: Sequence[str], results: Sequence[str]) -> None:
        inputs = [self._value(condition), *passed]
        text = str(condition)
        for symbol, (name, axis) in self._places.items():
            text = re.sub(rf"\b{symbol}\b", name if axis is None else f"{name}.shape[{axis}]", text)
        message = f"PyTorch's trace holds only where {text}; for other sizes, trace it with such ones"
        self.nodes.append(helper.make_node("Require", inputs, results, "sizes", domain=OWN_DOMAIN, message=message))

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"sizes/{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _value(self, expression: sympy.Basic) -> str:
        if expression.is_Symbol:
            name, axis = self._places[expression]
            size = name if axis is None else self._node("Shape", name, start=axis, end=axis + 1)
            return self._node("Cast", size, to=TensorProto.DOUBLE)
        if expression.is_Number:
            return self._node("Constant", value=helper.make_tensor("", TensorProto.DOUBLE, [], [float(expression)]))
        kind = type(expression).__name__
        operands = [self._value(argument) for argument in expression.args]
        if kind in _FOLDED:
            return functools.reduce(functools.partial(self._node, _FOLDED[kind]), operands)
        if kind in _UNARY:
            return self._node(_UNARY[kind], *operands)
        if kind == "Unequality":
            return self._node("Not", self._node("Equal", *operands))
        if kind in ("FloorDiv", "CleanDiv"):
            return self._node("Floor", self._node("Div", *operands))
        if kind in ("Mod", "PythonMod"):
            quotient = self._node("Floor", self._node("Div", *operands))
            return self._node("Sub", operands[0], self._node("Mul", quotient, operands[1]))
        raise ModelError(f"the trace assumes {expression}, which cannot be checked; export it with those sizes fixed")
