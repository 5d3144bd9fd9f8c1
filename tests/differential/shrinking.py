"""Makes a failing case as small as it will go, by trying simpler ones for as long as they fail alike."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from differential.cases import Build, assembled, subgraphs
from differential.data import recipe_of, sample
from differential.reference import Reference
from differential.tensors import onnx_type
from onnx import helper, numpy_helper

_MAX_ATTEMPTS = 150
LISTED_ELEMENTS = 24


def shrink(case, failure, check):
    """Returns the small case and its failure. `check` gives a case's failure, or None."""
    tried = set()
    while len(tried) < _MAX_ATTEMPTS:
        for key, simpler in _simpler(case):
            if key not in tried:
                tried.add(key)
                if (found := check(candidate := simpler())) and found.kind == failure.kind:
                    case, failure = candidate, found
                    break
        else:
            break
    return case, failure


def _edited(case, **parts):
    graph = case.model.graph
    present = {"nodes": graph.node, "inputs": graph.input, "initializers": graph.initializer}
    present |= {"outputs": [x.name for x in graph.output], "feeds": case.feeds, "builds": case.builds}
    return assembled(**present | parts)


def _simpler(case):
    """Each edit as a key, by which it is tried only once, and a function that makes it. The boldest come first."""
    graph, builds = case.model.graph, case.builds
    for build in builds if len(builds) > 1 else []:
        yield ("build", build), partial(replace, case, builds=(build,))
    if len(case.feeds) > 1:
        for run in sorted(range(len(case.feeds)), key=lambda run: sum(x.size for x in case.feeds[run].values())):
            yield ("run", run), partial(replace, case, feeds=[case.feeds[run]])
        return
    try:
        values = Reference(case.model).values(*case.feeds)
    except Exception:
        values = {}
    outputs = [x.name for x in graph.output]
    results = [name for node in graph.node for name in node.output if not node.op_type.startswith("Sequence")]
    for name in outputs if len(outputs) > 1 else []:
        yield ("drop", name), partial(_edited, case, outputs=[other for other in outputs if other != name])
    for name in results if len(outputs) == 1 else []:
        if name not in outputs:
            yield ("end at", name), partial(_edited, case, outputs=[name])
    for node in reversed(graph.node):
        if isinstance(value := values.get(name := node.output[0]), np.ndarray) and len(node.output) == 1:
            if name not in outputs:
                for form in ["constant"] * (value.size <= 8) + ["fixed", "open"]:
                    yield (form, name), partial(_cut, case, node, value, form)
            for source in node.input if not subgraphs(node) else []:
                if np.shape(old := values.get(source, [])) == value.shape and getattr(old, "dtype", "") == value.dtype:
                    yield ("skip", name, source), partial(_skipping, case, node, source)
    yield from _simpler_inputs(case)
    for field in ("llvm_optimises", "tiles", "cache_bytes", "threads"):
        if (plainer := replace(builds[0], **{field: getattr(Build, field)})) != builds[0]:
            yield field, partial(replace, case, builds=(plainer,))


def _simpler_inputs(case):
    (feeds,) = case.feeds
    for declared in case.model.graph.input:
        name, array = declared.name, feeds[declared.name]
        others = [x for x in case.model.graph.input if x is not declared]
        if not all(dim.HasField("dim_value") for dim in declared.type.tensor_type.shape.dim):
            yield ("pin", name), partial(_edited, case, inputs=[*others, _declaration(name, array, array.shape)])
        if array.size <= 8 and array.dtype == np.int64:
            initializers = [*case.model.graph.initializer, numpy_helper.from_array(array, name)]
            yield ("bake", name), partial(_edited, case, inputs=others, initializers=initializers)
        if array.size > LISTED_ELEMENTS and recipe_of(array) is None:
            for kind in ("plain", "wild"):
                shorter = feeds | {name: sample(kind, array.dtype, array.shape)}
                yield (kind, name), partial(replace, case, feeds=[shorter])


def _declaration(name, array, shape):
    return helper.make_tensor_value_info(name, onnx_type(array.dtype), shape)


def _cut(case, node, value, form):
    """With the node's result given instead."""
    graph, name = case.model.graph, node.output[0]
    nodes = [other for other in graph.node if other is not node]
    if form == "constant":
        return _edited(case, nodes=nodes, initializers=[*graph.initializer, numpy_helper.from_array(value, name)])
    declared = _declaration(name, value, value.shape if form == "fixed" else [None] * value.ndim)
    return _edited(case, nodes=nodes, inputs=[*graph.input, declared], feeds=[case.feeds[0] | {name: value}])


def _skipping(case, node, source):
    """With its operand in place of the node's result."""
    graph = onnx.GraphProto(node=[other for other in case.model.graph.node if other is not node])

    def renamed(names):
        return [source if name == node.output[0] else name for name in names]

    def rename_in(scope):
        for other in scope.node:
            other.input[:] = renamed(other.input)
            for inner in subgraphs(other):
                rename_in(inner)

    rename_in(graph)
    outputs = dict.fromkeys(renamed(x.name for x in case.model.graph.output))
    return _edited(case, nodes=graph.node, outputs=list(outputs))
