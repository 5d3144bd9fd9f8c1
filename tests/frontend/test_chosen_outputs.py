"""Importing a model as far as some of its tensors."""

import onnx
import pytest
import tensorkiln
from support import Graph, assert_close, normal
from tensorkiln.api.compilation import assemble
from tensorkiln.compiler.frontend.importer import import_model
from tensorkiln.compiler.passes.pipeline import optimise
from tensorkiln.targets.registry import host_target


def two_stages():
    """Only the first can be compiled: the second has an unknown operator, a missing weight and an unranked input."""
    g = Graph()
    g.input("x", ["batch", 3]), g.input("mask", None), g.input("scale", ["width"])
    g.initializers.append(onnx.TensorProto(name="gone", data_type=1, dims=[3], data_location="EXTERNAL"))
    g.nodes += [
        onnx.helper.make_node("Mul", ["x", g.constant(2.0)], ["doubled"], name="/first/Mul"),
        onnx.helper.make_node("Neg", ["doubled"], ["negated"]),
        onnx.helper.make_node("Unheard", ["negated", "mask", "scale", "gone"], ["y"]),
    ]
    return g.model("y")


def test_tensors_come_in_the_order_given_and_the_rest_is_dropped():
    imported = import_model(two_stages(), {"width": 4}, outputs=["negated", "x", "doubled"])
    assert [port.name for port in imported.signature.inputs] == ["x"]
    assert imported.metadata["unused"] == ["mask", "scale"]
    optimise(imported.graph, True, host_target().templates)
    model = assemble(host_target().program(imported.graph), host_target(), imported.signature, imported.metadata, 1)
    outputs = model.run({"x": (x := normal(2, 3))})
    assert list(outputs) == ["negated", "x", "doubled"]
    assert_close(list(outputs.values()), [-2 * x, x, 2 * x])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["y"], "unsupported operators: Unheard"),
        (["negatde"], "no tensor named 'negatde'; did you mean 'negated'"),
        (["/first/Mul"], r"that is a node, whose outputs are \['doubled'\]"),
        (["?"], r"its own outputs are \['y'\]"),
        ([""], "no tensor named ''"),
        ("doubled", "must be a list"),
        ([], "one or more"),
    ],
)
def test_refusals(outputs, message):
    with pytest.raises(tensorkiln.Error, match=message):
        import_model(two_stages(), {}, outputs=outputs)
