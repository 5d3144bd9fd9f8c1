"""A case as the source of a test, to paste into tests/core/test_found_faults.py."""

import dataclasses
import itertools

import numpy as np
from differential.cases import Build
from differential.data import recipe_of
from differential.growing import OPSET
from differential.shrinking import LISTED_ELEMENTS
from onnx import GraphProto, helper, numpy_helper


def _array(array):
    if array.size > LISTED_ELEMENTS and (recipe := recipe_of(array)):
        return f"sample{recipe!r}"
    text = repr((array.astype(np.float64) if "float" in array.dtype.name else array).tolist())
    text = text.replace("nan", "np.nan").replace("inf", "np.inf")
    if not array.size:
        return f"np.zeros({array.shape}, {array.dtype.name!r})"
    return f"np.array({text}, {array.dtype.name!r})"


class _Printer:
    def __init__(self):
        self.lines, self.inputs, self._serial = [], {}, itertools.count(1)
        self._names = {"": "None"}

    def _define(self, name, stem):
        self._names[name] = f"{stem}{next(self._serial)}"
        return self._names[name]

    def graph(self, graph, g):
        """Writes the lines that build it in `g`, and returns its results."""
        self.lines.append(f"{g} = Graph()")
        self._names |= {x.name: _array(numpy_helper.to_array(x)) for x in graph.initializer}
        for value in graph.input:
            type, variable = value.type.tensor_type, self._define(value.name, "x")
            shape = [x.dim_value if x.HasField("dim_value") else None for x in type.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(type.elem_type).name
            self.lines.append(f"{variable} = {g}.input({variable!r}, {shape}, {dtype!r})")
            self.inputs[value.name] = variable
        for node in graph.node:
            arguments = [self._names[name] for name in node.input]
            arguments += [f"{x.name}={self._attribute(helper.get_attribute_value(x))}" for x in node.attribute]
            arguments += [f"outputs={len(node.output)}"] * (len(node.output) > 1)
            results = ", ".join(self._define(name, "y") for name in node.output)
            self.lines.append(f"{results} = {g}.{node.op_type}({', '.join(arguments)})")
        names = (self._names[x.name] for x in graph.output)
        return ", ".join(name if name.isidentifier() else f"{g}.constant({name})" for name in names)

    def _attribute(self, value):
        if isinstance(value, GraphProto):
            body = f"body{next(self._serial)}"
            return f"{body}.graph({self.graph(value, body)})"
        return repr(value.decode() if isinstance(value, bytes) else value)


def _build(build):
    changed = (f"{name}={x!r}" for name, x in dataclasses.asdict(build).items() if x != getattr(Build, name))
    return f"Build({', '.join(changed)})"


def as_test(case, name):
    printer = _Printer()
    arguments = [f"g.model({printer.graph(case.model.graph, 'g')}, opset={OPSET})"]
    for feeds in case.feeds:
        arguments.append(f"{{{', '.join(f'{printer.inputs[name]}: {_array(x)}' for name, x in feeds.items())}}}")
    arguments.append(f"builds=[{', '.join(map(_build, case.builds))}]")
    return "\n    ".join([f"def test_{name}():", *printer.lines, f"assert_right({', '.join(arguments)})"])
