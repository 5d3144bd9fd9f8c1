"""`tensorkiln check`: its three answers, its decisions, and the layer that it blames."""

import json
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support import Graph, normal, oracle
from tensorkiln.api import compilation, compiling
from tensorkiln.cli.main import main
from tensorkiln.tools.checking.comparison import Tolerance, compare


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*arguments):
    return CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)


def report(*arguments):
    result = check(*arguments, "--json")
    found = json.loads(result.stdout)
    assert found["status"] == result.exit_code
    return found


def save(g, *outputs, path="model.onnx", **options):
    """With the types of its outputs, which a valid file has."""
    model = onnx.shape_inference.infer_shapes(g.model(*outputs))
    onnx.save(model, path, **options)
    return model


def network():
    """Three residual blocks. The Relu after a block hides some of any error in it."""
    g = Graph()
    x = g.input("x", ["n", 8])
    for block in range(3):
        inner = g.LeakyRelu(
            g.MatMul(x, normal(8, 8, seed=block) / 3, name=f"dense{block}"), alpha=0.5, name=f"leak{block}"
        )
        x = g.Relu(g.Add(x, inner))
    return g, g.Softmax(x)


def set_slope(node):
    node.attribute[0].f = 0.6


def plant(monkeypatch, name, spoil, only_if_fused=False):
    """The compiler, and no reference, gets the node spoilt."""
    import_model = compilation.import_model

    def import_wrongly(source, dims, shapes, outputs):
        model = onnx.load(source)
        node = next(node for node in model.graph.node if node.name == name)
        if not (only_if_fused and node.input[0] in (outputs or ())):
            spoil(node)
        return import_model(model, dims, shapes, outputs)

    monkeypatch.setattr(compilation, "import_model", import_wrongly)


@pytest.mark.posix
@pytest.mark.parametrize("reference", ["onnxruntime", "onnx.reference"])
def test_a_sound_model_passes_with_its_weights_behind_links(reference, tmp_path):
    g = Graph()
    y = g.Softmax(g.Reshape(g.MatMul(g.input("x", ["n", 64]), normal(64, 10)), np.int64([-1, 5])))
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    save(g, y, path="blobs/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    found = report("snapshot/model.onnx", "--dim", "n=3", "--reference", reference)
    assert [found[question]["passed"] for question in ("valid", "runs", "agrees")] == [True] * 3
    assert found["status"] == 0 and found["outputs"][y]["absolute"] < 1e-5
    assert found["outputs"][y]["decisions"] == [{"kind": "top class", "changed": 0, "total": 6, "first": None}]


def test_the_three_questions_are_separate():
    g = Graph()
    x = g.input("x", [2])
    onnx.save(g.model(g.Relu(x)), "untyped.onnx")
    found = report("untyped.onnx")
    assert (found["status"], found["valid"]["passed"], found["agrees"]["passed"]) == (4, False, True)

    save(g, g.Relu(x))
    found = report("model.onnx", "--target", "armv7")
    assert (found["status"], found["runs"]["passed"], found["agrees"]["passed"]) == (3, None, None)

    g = Graph()
    save(g, g.ImageDecoder(g.input("x", [9], np.uint8)))
    found = report("model.onnx")
    assert (found["status"], found["valid"]["passed"], found["runs"]["passed"]) == (1, True, False)
    assert "ImageDecoder" in found["runs"]["detail"]


def test_inputs_that_do_not_fit_are_not_held_against_the_target():
    g = Graph()
    save(g, g.Relu(g.input("x", [2])))
    np.savez("inputs.npz", x=normal(3))
    found = report("model.onnx", "--input", "inputs.npz")
    assert found["status"] == 3 and "an extent of 3" in found["runs"]["detail"]


@pytest.mark.parametrize(("block", "reference"), [(0, "onnxruntime"), (2, "onnx.reference")])
def test_the_first_wrong_layer_is_found(monkeypatch, block, reference):
    save(*network())
    plant(monkeypatch, f"leak{block}", set_slope)
    result = check("model.onnx", "--dim", "n=20", "--reference", reference)
    assert result.exit_code == 1
    assert f"from LeakyRelu node 'leak{block}'" in result.stdout and "do not account for it" in " ".join(
        result.stdout.split()
    )


def test_a_fault_that_needs_fusion_is_not_laid_to_one_layer(monkeypatch):
    save(*network())
    plant(monkeypatch, "leak1", set_slope, only_if_fused=True)
    layer = report("model.onnx", "--dim", "n=20")["layer"]
    assert layer["cause"] == "fusion" and layer["kernel"] == ["MatMul node 'dense1'", "LeakyRelu node 'leak1'"]


def test_a_layer_that_only_magnifies_rounding_is_not_called_wrong(monkeypatch):
    g = Graph()
    save(g, g.Floor(g.Add(g.input("x", [2]), 1e-6, name="nudge"), name="floor"))
    np.savez("inputs.npz", x=np.float32([3, 4]))
    plant(monkeypatch, "nudge", lambda node: setattr(node, "op_type", "Sub"))
    layer = report("model.onnx", "--input", "inputs.npz")["layer"]
    assert (layer["cause"], layer["node"]) == ("amplified", "Floor node 'floor'") and 0 < layer["input_error"] < 1e-5


@pytest.mark.parametrize("remedy", ["--atol 1", "--max-changes 2"])
def test_the_advice_for_an_integer_output_works(monkeypatch, remedy):
    g = Graph()
    save(g, g.Cast(g.Add(g.input("x", [2]), 1e-6, name="nudge"), to=onnx.TensorProto.INT8))
    np.savez("inputs.npz", x=np.float32([3, 4]))
    plant(monkeypatch, "nudge", lambda node: setattr(node, "op_type", "Sub"))
    advice = " ".join(check("model.onnx", "--input", "inputs.npz").stdout.split())
    assert remedy in advice and "--rtol" not in advice and "An error of up to" not in advice
    assert check("model.onnx", "--input", "inputs.npz", *remedy.split()).exit_code == 0


def test_random_numbers_leave_the_question_open():
    g = Graph()
    x = g.input("x", [5])
    save(g, g.Add(g.Tanh(x), g.RandomNormalLike(x)))
    found = report("model.onnx")
    assert (found["status"], found["layer"]["cause"]) == (3, "random")


def test_a_dropout_that_trains_is_random_and_excuses_no_other_output(monkeypatch):
    g = Graph()
    x = g.input("x", [50])
    save(g, g.Dropout(x, np.float32(0.5), np.array(True)), g.LeakyRelu(x, alpha=0.5, name="leak"))
    assert check("model.onnx").exit_code == 3
    plant(monkeypatch, "leak", set_slope)
    found = report("model.onnx")
    assert (found["status"], found["layer"]["node"]) == (1, "LeakyRelu node 'leak'")


def test_outputs_without_a_number_prove_nothing():
    g = Graph()
    x = g.input("x", ["n"])
    save(g, root := g.Sqrt(g.Neg(g.Exp(x))), negated := g.Neg(x))
    found = report("model.onnx")
    assert found["status"] == 0 and f"{root!r} came out empty or all NaN" in found["notes"][0]
    assert check("model.onnx", "--tensor", root).exit_code == 3
    assert check("model.onnx", "--tensor", negated, "--dim", "n=0").exit_code == 3


@pytest.mark.parametrize(
    ("name", "rank", "status"),
    [("last_hidden_state", 3, 0), ("y", 3, 0), ("sentence_embedding", 2, 0), ("logits", 3, 1), ("y", 2, 1)],
)
def test_a_near_tie_fails_scores_but_not_a_hidden_state(name, rank, status):
    graph = onnx.parser.parse_graph(f"g (float[{'1,' * (rank - 1)}3] x) => (float {name}) {{ {name} = Neg(x) }}")
    graph.output[0].type.CopyFrom(graph.input[0].type)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)]), "model.onnx")
    np.save("x.npy", np.float32([-2, -2.000001, 5]).reshape([1] * (rank - 1) + [3]))
    np.save("saved.npy", [2.000001, 2, -5])
    arguments = "model.onnx", "--input", "x.npy", "--reference", "saved.npy"
    found = report(*arguments)
    assert (found["status"], found["outputs"][name]["decisions"][0]["changed"]) == (status, 1)
    assert ("only rounding changed" if status else "rounding moved the largest entry") in found["notes"][0]
    assert check(*arguments, "--max-changes", "0").exit_code == 1


def test_labels_that_run_saved_as_csv_are_the_same_labels():
    g = Graph()
    labels = {"keys_int64s": [0, 1], "values_strings": ["007", "=1"], "domain": "ai.onnx.ml"}
    save(g, g.LabelEncoder(g.input("x", [9], np.int64), **labels))
    CliRunner().invoke(main, ["run", "model.onnx", "-o", "saved.csv"])
    assert check("model.onnx", "--reference", "saved.csv").exit_code == 0


def test_a_score_that_crosses_one_half_by_rounding_is_a_changed_decision():
    g = Graph()
    save(g, score := g.Sigmoid(g.input("x", ["n", 1])))
    np.savez("inputs.npz", x=np.float32([[-2], [4e-7], [3]]))
    np.save("saved.npy", [1 / (1 + np.exp(2)), 0.49999997, 1 / (1 + np.exp(-3))])
    arguments = "model.onnx", "--input", "inputs.npz", "--reference", "saved.npy"
    found = report(*arguments)
    assert found["status"] == 1 and found["outputs"][score]["error"] <= found["tolerance"]["rtol"]
    assert found["outputs"][score]["decisions"] == [{"kind": "side of 0.5", "changed": 1, "total": 3, "first": [1, 0]}]
    assert "1 of 3 (side of 0.5, first at [1, 0])" in check(*arguments).stdout
    assert check(*arguments, "--max-changes", "1").exit_code == check(*arguments, "--threshold", "0.7").exit_code == 0


def test_saved_outputs_that_differ_are_traced_to_the_export_or_to_a_layer(monkeypatch):
    (y,) = oracle(save(*network()), {"x": normal(20, 8)})
    np.savez("inputs.npz", x=normal(20, 8))
    np.savetxt("right.csv", y, delimiter=",")
    np.savez("other.npz", y[::-1])
    arguments = "model.onnx", "--input", "inputs.npz", "--reference"
    assert check(*arguments, "right.csv").exit_code == 0
    found = report(*arguments, "other.npz")
    assert (found["status"], found["layer"]) == (1, None) and "agrees with Tensorkiln" in found["notes"][0]
    plant(monkeypatch, "leak0", set_slope)
    assert report(*arguments, "right.csv")["layer"]["node"] == "LeakyRelu node 'leak0'"


def test_a_kiln_is_checked_as_it_is():
    g = Graph()
    y = g.Mul(g.input("x", ["n"]), 2.0)
    compiling.compile(save(g, y)).save("model.kiln")
    assert check("model.kiln", "model.onnx").exit_code == 0
    assert "needs something to be compared with" in check("model.kiln").stderr
    g.initializers[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(3), g.initializers[0].name))
    save(g, y)
    stale = check("model.onnx", "model.kiln")
    assert stale.exit_code == 1 and "No layer can be blamed" in stale.stdout and "another version" in stale.stdout
    save(*network())
    assert "'model.kiln' is not from 'model.onnx'" in check("model.kiln", "model.onnx").stderr


def test_labels_and_maps_are_compared_and_what_goes_unchecked_is_said(tmp_path):
    g = Graph()
    x = g.Softmax(g.input("x", ["n", 2]))
    save(g, label := g.ArgMax(x, axis=1), maps := g.ZipMap(x, classlabels_strings=["a", "b"], domain="ai.onnx.ml"))
    np.savez("inputs.npz", x=np.float32([[0, np.log(3)]]))
    assert check("model.onnx", "--input", "inputs.npz").exit_code == 0
    (tmp_path / "saved.csv").write_text("0.75,0.25\n")
    found = report("model.onnx", "--input", "inputs.npz", "--reference", f"{maps}=saved.csv")
    assert found["outputs"][maps]["decisions"][0]["changed"] == 1 and label in found["notes"][0]


def test_without_onnx_runtime_the_reference_is_onnxs_own_with_its_faults_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    g = Graph()
    onnx.save(g.model(g.Softmax(g.input("x", [2, 3, 4]), axis=1), opset=11), "model.onnx")
    plant(monkeypatch, "", lambda node: setattr(node, "op_type", "LogSoftmax"))
    found = report("model.onnx")
    assert found["reference"] == "onnx.reference" and "itself wrong on some uses of Softmax" in found["notes"][0]
    assert "not installed" in check("model.onnx", "--reference", "onnxruntime").stderr


@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1.00001], True),
        ([np.nan, 2], [2, 2], False),
        ([3, 2], [np.nan, 2], False),
        ([np.inf, 2], [-np.inf, 2], False),
        ([1e-6, 5, 7], [-1e-6, 5, 7], True),
        ([-1e9, 5.1, 7], [-1e9, 5, 7], False),
        ([-1e9, -1e9, -1e9, 5.1], [-1e9, -1e9, -1e9, 5], False),
        ([[300, 200, 0.8]] * 8, [[300, 200, 0.75]] * 8, False),
        ([[300.01, 200, 0.75001]] * 8, [[300, 200, 0.75]] * 8, True),
        ([-1e-12, 3e-12], [-2e-12, 3e-12], False),
        ([[2, 2.00001]], [[2.00001, 2]], False),
        ([2, 2], [2], False),
        ([], [], True),
    ],
)
def test_what_counts_as_the_same(actual, expected, passes):
    assert compare(np.float32(actual), np.float32(expected), Tolerance()).passes(Tolerance()) == passes


def test_integers_must_be_exact_however_large():
    assert not compare(np.int64([2**60]), np.int64([2**60 + 1]), Tolerance()).passes(Tolerance())
    assert compare(np.uint8([3]), np.uint8([4]), Tolerance(atol=1)).passes(Tolerance())


def test_a_saved_array_of_an_odd_type_is_compared_or_misfits():
    assert compare(np.array(["é"], object), np.array(["é".encode()]), Tolerance(), is_saved=True).passes(Tolerance())
    for dtype in (complex, "f4,f4", "V2", "M8[s]", "U1"):
        assert compare(np.float32([0]), np.zeros(1, dtype), Tolerance(), is_saved=True).misfit
