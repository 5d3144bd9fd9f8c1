"""Files that are no models, external data that is not where it should be, and what the fuzzer found."""

import gzip
import os
import pickle
import random

import numpy as np
import onnx
import pytest
import tensorkiln
from mutations import Mutator, seeds_of
from support import Graph, assert_close, normal, run
from tensorkiln.compiler.frontend.importer import import_model
from tensorkiln.compiler.ir.verifier import verify
from test_node_cases import cases_of

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
PAGE = b"\xef\xbb\xbf\n\n<!DOCTYPE html><html><body>Sign in</body></html>"


def shift():
    g = Graph()
    return g.model(g.Add(g.input("input", ["size"]), normal(8), name="node"))


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "is empty"),
        (b"\r\n", "is empty"),
        (POINTER, "is a Git LFS pointer"),
        (PAGE, "is a web page"),
        (b"Entry not found", "is text"),
        (b'{"error": "Access denied"}', "is text"),
        (bytes(5000), "holds zeros"),
        (b"PK\x03\x04" + bytes(30), "is a zip archive"),
        (gzip.compress(shift().SerializeToString(), mtime=0), "compressed with gzip"),
        (pickle.dumps({"weights": [1.0]}), "is a Python pickle"),
        (b'\x10\0\0\0\0\0\0\0{"a":{}}        ', "is a safetensors file"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "is a TensorFlow Lite model"),
        (random.Random(0).randbytes(300), "is not an ONNX model"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_no_model_is_called_what_it_is(tmp_path, data, text):
    (path := tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(tensorkiln.Error, match=rf"m\.onnx' .*{text}"):
        tensorkiln.compile(path)


def test_a_file_cut_anywhere_in_its_graph_is_called_truncated():
    model = shift()
    del model.opset_import[:]
    data = model.SerializeToString()
    for end in range(1, len(data)):
        with pytest.raises(tensorkiln.Error, match="is truncated"):
            import_model(data[:end], {})


def saved_apart(folder, location="weights.bin", **entries):
    model = shift()
    (tensor,) = model.graph.initializer
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "weights.bin").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=value)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


LINKS = [pytest.param(location, marks=pytest.mark.posix) for location in ("link.bin", "up/private.bin")]


@pytest.mark.parametrize("location", ["../private.bin", "{root}/private.bin", "../model2/x", *LINKS])
def test_external_data_cannot_leave_the_folder(tmp_path, location):
    path = saved_apart(tmp_path / "model", location.format(root=tmp_path))
    (tmp_path / "private.bin").write_bytes(bytes(32))
    if os.name == "posix":
        path.with_name("link.bin").symlink_to(tmp_path / "private.bin")
        path.with_name("up").symlink_to(tmp_path)
    with pytest.raises(tensorkiln.Error, match="lies outside its folder"):
        tensorkiln.compile(path)


def test_external_data_on_another_drive_is_not_even_looked_at(tmp_path, monkeypatch):
    """A drive may be another machine's, to which Windows would log on."""
    path = saved_apart(tmp_path, "Q:/private.bin")
    resolved = []
    realpath = os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path, **flags: resolved.append(path) or realpath(path, **flags))
    with pytest.raises(tensorkiln.Error, match="lies outside its folder" if os.name == "nt" else "is missing"):
        tensorkiln.compile(path)
    assert not [path for path in resolved if str(path).startswith("Q:")]


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ({"location": "a\0b"}, "is no name of a file"),
        ({"location": "x" * 5000}, "is missing"),
        ({"location": ""}, "is missing"),
        ({"offset": "-8"}, "does not match its shape"),
        ({"offset": "soon"}, "does not match its shape"),
        ({"offset": str(2**70)}, "is truncated"),
        ({"length": "4"}, "does not match its shape"),
    ],
)
def test_external_entries_are_checked(tmp_path, entries, text):
    with pytest.raises(tensorkiln.Error, match=text):
        tensorkiln.compile(saved_apart(tmp_path, **entries))


@pytest.mark.parametrize(("data", "text"), [(POINTER, "is a Git LFS pointer"), (PAGE, "is a web page")])
def test_a_stand_in_for_external_data_is_not_taken_for_weights(tmp_path, data, text):
    path = saved_apart(tmp_path)
    path.with_name("weights.bin").write_bytes(data)
    with pytest.raises(tensorkiln.Error, match=rf"'weights\.bin' {text}"):
        tensorkiln.compile(path)


def test_a_small_file_cannot_stand_for_many_weights(tmp_path):
    def model(offsets):
        g = Graph()
        for number, offset in enumerate(offsets):
            tensor = onnx.TensorProto(name=f"w{number}", data_type=1, dims=[100], data_location="EXTERNAL")
            tensor.external_data.add(key="location", value="w.bin")
            tensor.external_data.add(key="offset", value=str(offset))
            g.initializers.append(tensor)
        (tmp_path / "m.onnx").write_bytes(g.model(g.Sum(*(x.name for x in g.initializers))).SerializeToString())
        return tmp_path / "m.onnx"

    np.ones(110, np.float32).tofile(tmp_path / "w.bin")
    assert run(model([4] * 10), {})[0].tolist() == [10] * 100
    with pytest.raises(tensorkiln.Error, match=r"overlap in 'w\.bin'"):
        tensorkiln.compile(model(range(0, 40, 4)))


@pytest.mark.posix
def test_the_shared_blobs_of_the_hugging_face_cache(tmp_path):
    path = saved_apart(tmp_path / "models--a--b/snapshots/main/onnx")
    (blobs := tmp_path / "models--a--b/blobs").mkdir()
    for name, prefix in (("m.onnx", "0a"), ("weights.bin", "f3")):
        (tmp_path / "blobs" / prefix).mkdir(parents=True)
        path.with_name(name).rename(tmp_path / "blobs" / prefix / "hash")
        (blobs / prefix).symlink_to(f"../../blobs/{prefix}/hash")
        path.with_name(name).symlink_to(f"../../../blobs/{prefix}")
    with pytest.raises(tensorkiln.Error, match="lies outside its folder"):
        tensorkiln.compile(path)
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    assert_close(run(path, {"input": normal(8)}), [2 * normal(8)])


def garbled(word):
    return shift().SerializeToString().replace(word, word[:-1] + b"\xff")


def test_text_that_is_not_utf8():
    for harmless in (b"node", b"size", b"constant", b"test"):
        assert_close(run(garbled(harmless), {"input": normal(8)}), [2 * normal(8)])
    for word, text in ((b"input", "of an input or output is not UTF-8"), (b"Add", "unsupported operators")):
        with pytest.raises(tensorkiln.Error, match=text):
            tensorkiln.compile(garbled(word))


def test_what_is_given_twice_is_refused():
    model = shift()
    model.graph.node.append(model.graph.node[0])
    with pytest.raises(tensorkiln.Error, match="a second time"):
        tensorkiln.compile(model)
    g = Graph()
    model = g.model(g.Softmax(g.input("x", [2, 2]), axis=0))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("axis", 1))
    with pytest.raises(tensorkiln.Error, match="has the attribute 'axis' twice"):
        tensorkiln.compile(model)


SURE_TO_FAIL = {
    "LpPool": lambda g, x: g.LpPool(x, kernel_shape=[9], p=3),
    "MatMul": lambda g, x: g.MatMul(x, normal(3, 2)),
    "Resize": lambda g, x: g.Resize(x, None, None, [8]),
    "AveragePool": lambda g, x: g.AveragePool(x, kernel_shape=[9]),
    "Resize by scales": lambda g, x: g.Resize(x, None, np.float32([1, 1, -np.inf]), mode="linear", antialias=1),
    "Attention": lambda g, x: g.Attention(x, x, x, q_num_heads=2, kv_num_heads=100),
}


@pytest.mark.parametrize("op", SURE_TO_FAIL)
def test_a_branch_that_is_sure_to_fail_still_compiles(op):
    g, bad, good = Graph(), Graph(), Graph()
    x = g.input("x", [1, 1, 4])
    branches = bad.graph(SURE_TO_FAIL[op](bad, x)), good.graph(good.Neg(x))
    model = tensorkiln.compile(
        g.model(g.If(g.input("flag", [], bool), then_branch=branches[0], else_branch=branches[1]), opset=23)
    )
    assert_close(*model.run({"x": normal(1, 1, 4), "flag": False}).values(), -normal(1, 1, 4))
    with pytest.raises(tensorkiln.Error, match=f"{op.split()[0]} node"):
        model.run({"x": normal(1, 1, 4), "flag": np.True_})


def test_a_negative_extent_is_refused_even_in_a_branch():
    g, bad = Graph(), Graph()
    branch = bad.graph(bad.GroupNormalization(g.input("x", [1, 4, 2]), normal(4), normal(4), num_groups=-1))
    model = g.model(g.If(g.input("flag", [], bool), then_branch=branch, else_branch=branch), opset=21)
    with pytest.raises(tensorkiln.Error, match=r"GroupNormalization node .* negative extent"):
        tensorkiln.compile(model)


@pytest.mark.filterwarnings("error")
def test_a_constant_that_overflows_is_infinite_without_a_warning():
    g = Graph()
    assert run(g.model(g.ReduceSum(np.float32([3e38, 3e38]))), {})[0].tolist() == [np.inf]


def test_mutated_node_tests_are_imported_or_refused(pytestconfig):
    """A few hundred of what fuzz_importer.py tries by the hundred thousand."""
    cases, rng = [case for name, case in cases_of(pytestconfig).items() if "expanded" not in name], random.Random(0)
    seeds, refused = [seed for case in rng.sample(cases, 200) for seed in seeds_of(case)], 0
    for seed in seeds:
        model = onnx.load_from_string(seed)
        for _ in range(2):
            Mutator(model, rng, lambda: onnx.load_from_string(rng.choice(seeds))).mutate()
        try:
            verify(import_model(model.SerializeToString(), {}).graph)
        except tensorkiln.Error:
            refused += 1
    assert 0.2 < refused / len(seeds) < 0.8
