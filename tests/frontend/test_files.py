"""The forms that a model comes in, and what real files contain."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import tensorkiln
from onnx import AttributeProto, TensorProto, helper
from support import Graph, assert_agrees, assert_close, kernels_of, normal, oracle, run
from tensorkiln.compiler.frontend.reading import bundled

FEEDS = {"x": normal(2, 64)}


def layer():
    g = Graph()
    return g.model(g.Relu(g.Add(g.MatMul(g.input("x", ["n", 64]), normal(64, 8)), normal(8))))


def save_apart(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_a_path_bytes_and_a_proto_are_the_same_model(tmp_path):
    model = layer()
    data, expected = model.SerializeToString(), oracle(model, FEEDS)
    (tmp_path / "m.onnx").write_bytes(data)
    for source in (model, data, bytearray(data), tmp_path / "m.onnx", str(tmp_path / "m.onnx")):
        assert_close(run(source, FEEDS), expected)
    assert model.SerializeToString() == data


@pytest.mark.posix
def test_external_data_is_found_through_links(tmp_path):
    """The Hugging Face cache links both files to blobs that have other names."""
    (tmp_path / "blobs").mkdir(), (tmp_path / "snapshot").mkdir()
    path = save_apart(layer(), tmp_path / "blobs/m.onnx")
    assert_close(run(path, FEEDS), oracle(layer(), FEEDS))
    assert bundled(path).files == {"weights.bin": path.with_name("weights.bin").read_bytes()}
    for number, name in enumerate(("m.onnx", "weights.bin")):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name).rename(path.with_name(str(number))))
    assert_close(run(tmp_path / "snapshot/m.onnx", FEEDS), oracle(layer(), FEEDS))


def test_external_data_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "inner").mkdir()
    path = save_apart(layer(), tmp_path / "m.onnx")
    with pytest.raises(tensorkiln.Error, match=r"keeps its weights in 'weights\.bin'; pass its path"):
        tensorkiln.compile(path.read_bytes())
    outside = onnx.load(path, load_external_data=False)
    outside.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "inner/m.onnx").write_bytes(outside.SerializeToString())
    with pytest.raises(tensorkiln.Error, match="lies outside its folder"):
        tensorkiln.compile(tmp_path / "inner/m.onnx")
    path.with_name("weights.bin").write_bytes(bytes(100))
    with pytest.raises(tensorkiln.Error, match=r"'weights\.bin' is truncated: it has 100 bytes of at least 2,048"):
        tensorkiln.compile(path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(tensorkiln.Error, match="is missing; put it beside the model"):
        tensorkiln.compile(path)


def test_a_source_of_another_kind_is_refused():
    with pytest.raises(tensorkiln.Error, match=r"expected a path, bytes or an onnx\.ModelProto"):
        tensorkiln.compile(17)


def with_functions(model, *functions):
    model.functions.extend(functions)
    model.opset_import.add(domain="local", version=1)
    return model


def function(name, inputs, outputs, nodes, **options):
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, outputs, nodes, imports, **options)


def test_local_functions_pass_on_attributes_defaults_and_absent_inputs():
    elu, call = helper.make_node("Elu", ["x"], ["e"]), helper.make_node("Inner", ["x"], ["y"], domain="local")
    elu.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    call.attribute.add(name="slope", ref_attr_name="gain", type=AttributeProto.FLOAT)
    nodes = [elu, helper.make_node("Clip", ["e", "low"], ["y"])]
    inner = function("Inner", ["x", "low"], ["y", "e"], nodes, attribute_protos=[helper.make_attribute("slope", 3.0)])
    g = Graph()
    x = g.input("x", [2, 64])
    results = g.Outer(x, gain=0.5, domain="local"), *g.Inner(x, -0.25, domain="local", outputs=2)
    model = with_functions(g.model(*results), inner, function("Outer", ["x"], ["y"], [call], attributes=["gain"]))
    gentle, steep = (np.where(FEEDS["x"] > 0, FEEDS["x"], alpha * np.expm1(FEEDS["x"])) for alpha in (0.5, 3))
    assert_close(run(model, FEEDS), [gentle, np.maximum(steep, -0.25), steep])


def test_a_function_that_calls_itself_is_refused():
    g, call = Graph(), helper.make_node("Again", ["x"], ["y"], domain="local")
    model = with_functions(g.model(g.Again(g.input("x", [1]), domain="local")), function("Again", ["x"], ["y"], [call]))
    with pytest.raises(tensorkiln.Error, match="'Again' calls itself"):
        tensorkiln.compile(model)


def test_an_error_inside_an_operators_own_definition_names_the_node():
    g = Graph()
    model = g.model(g.CenterCropPad(g.input("x", [4, 4]), [1, 2, 3], name="crop"))
    with pytest.raises(tensorkiln.Error, match=r"^CenterCropPad node 'crop': "):
        tensorkiln.compile(model)


def test_unsorted_nodes_stale_types_and_unused_unknown_operators():
    model = layer()
    expected, nodes = oracle(model, FEEDS), [*model.graph.node, helper.make_node("Print", ["x"], ["unused"])]
    del model.graph.node[:]
    model.graph.node.extend(reversed(nodes))
    model.graph.value_info.append(helper.make_tensor_value_info(nodes[0].output[0], TensorProto.INT8, [1, 1, 1]))
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.DOUBLE, [1, 8]))
    model.opset_import.add(domain="ai.onnx", version=21)
    assert_close(run(model, FEEDS), expected)
    del model.opset_import[:]
    assert_close(run(model, FEEDS), expected)


def test_a_cycle_and_a_missing_value_are_refused():
    model = layer()
    model.graph.node[0].input[0] = model.graph.output[0].name
    with pytest.raises(tensorkiln.Error, match="has a cycle"):
        tensorkiln.compile(model)
    model.graph.node[0].input[0] = "nowhere"
    with pytest.raises(tensorkiln.Error, match="nothing defines its input 'nowhere'"):
        tensorkiln.compile(model)


def test_an_initializer_that_is_an_input_is_a_constant_unless_it_is_given_a_shape():
    model = layer()
    bias = model.graph.initializer[1].name
    model.graph.input.append(helper.make_tensor_value_info(bias, TensorProto.FLOAT, [8]))
    assert_agrees(model, FEEDS)
    feeds = FEEDS | {bias: np.ones(8, np.float32)}
    with pytest.raises(tensorkiln.Error, match="compiled as its initializer; to feed it, name it in shapes="):
        run(model, feeds)
    assert_close(run(model, feeds, shapes={bias: [None]}), oracle(model, feeds))


def test_a_scalar_may_be_fed_as_a_vector_of_one():
    g = Graph()
    model = tensorkiln.compile(g.model(g.Mul(g.input("x", [3]), g.input("gain", []))))
    for gain in (2.0, np.float32(2), np.float32([2])):
        assert_close(*model.run({"x": normal(3), "gain": gain}).values(), 2 * normal(3))
    for gain in (np.float32([]), np.float32([2, 2])):
        with pytest.raises(tensorkiln.Error, match=r"input 'gain' has a rank of 1, but the model expects float32\[\]"):
            model.run({"x": normal(3), "gain": gain})


def test_shapes_gives_an_input_a_rank_or_opens_or_pins_its_dims():
    g = Graph()
    model = g.model(g.Softmax(g.input("x", None)), g.Squeeze(g.input("y", [None, -1, 1])))
    with pytest.raises(tensorkiln.Error, match=r"input 'x' has no declared rank.*shapes="):
        tensorkiln.compile(model)
    compiled = tensorkiln.compile(model, shapes={"x": ["rows", None], "y": (1, 4, None)}, dims={"rows": 2})
    feeds = {"x": normal(2, 5), "y": normal(1, 4, 1)}
    assert_close(list(compiled.run(feeds).values()), oracle(model, feeds))
    with pytest.raises(tensorkiln.Error, match=r"expects float32\[2, \?\]"):
        compiled.run(feeds | {"x": normal(3, 5)})
    for shapes, text in ({"z": []}, "'z', which is no input"), ({"x": [-1]}, "list of sizes"), ([1], "must be a dict"):
        with pytest.raises(tensorkiln.Error, match=text):
            tensorkiln.compile(model, shapes=shapes)


def test_one_name_may_stand_for_different_sizes():
    g = Graph()
    model = g.model(g.Concat(g.input("a", ["n"]), g.input("b", ["n"]), axis=0))
    assert_agrees(model, {"a": normal(2), "b": normal(5)})


def test_outputs_that_are_inputs_constants_or_each_other_are_arrays_of_their_own():
    g = Graph()
    x = g.input('in/put:0 "%s" ö', [3])
    y = g.Exp(x)
    outputs = run(g.model(x, y, g.Identity(y), y, g.constant(normal(3))), feeds := {x: normal(3)})
    assert_close(outputs, [normal(3), np.exp(normal(3)), np.exp(normal(3)), normal(3)])
    assert not any(np.shares_memory(a, b) for a in outputs for b in [*outputs, *feeds.values()] if a is not b)


def test_an_operator_that_onnx_runtime_had_before_onnx():
    g = Graph()
    model = g.model(g.LayerNormalization(g.input("x", [2, 64]), normal(64), normal(64)), opset=12)
    assert_agrees(model, FEEDS)
    assert len(kernels_of(model)) == 1


MEASURE = """
import sys, numpy, tensorkiln
model = tensorkiln.compile(sys.argv[1])
(y,) = model.run({"rows": [0, int(sys.argv[2])]}).values()
print(*y[:, -1], *(line.split()[1] for line in open("/proc/self/status") if line.startswith("RssAnon")))
"""


@pytest.mark.linux
@pytest.mark.long
def test_a_model_over_two_gigabytes_is_held_once(tmp_path):
    rows, columns = 600_000, 1024
    g = Graph()
    model = g.model(g.Gather("table", g.input("rows", [2], np.int64)))
    table = model.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, columns])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    weights = np.memmap(tmp_path / "table.bin", np.float32, "w+", shape=(rows, columns))
    weights[[0, -1], -1] = 3, 7
    weights.flush()
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "m.onnx", str(rows - 1)])
    first, last, kilobytes = map(float, printed.split())
    assert (first, last) == (3, 7)
    assert 1024 * kilobytes < 1.2 * weights.nbytes
