"""The program kiln-run."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
import tensorkiln
from devices import HERE, call, program, runtime_folder
from support import Graph, assert_close, normal, oracle, require_tool


@pytest.fixture(scope="module")
def kiln_run():
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0"
    return [require_tool("setarch"), "-R", program(runtime_folder() / "kiln-run.c", HERE, *flags)]


def prepare(folder, model, feeds):
    tensorkiln.compile(model).save(folder / "model.kiln")
    for name, array in feeds.items():
        np.save(folder / f"{name}.npy", array)
    return ["model.kiln", *(f"{name}.npy" for name in feeds)]


def test_it_writes_the_outputs_in_order(tmp_path, kiln_run):
    g = Graph()
    a, b = g.input("a", ["n", 3, 4]), g.input("b", [], np.int64)
    model = g.model(g.MatMul(a, normal(4, 2)), g.Less(b, 7), g.Slice(a, [0], [0]), g.SequenceConstruct(a, g.Neg(a)))
    feeds = {"a": np.asfortranarray(normal(2, 3, 4)), "b": np.array(5)}
    shown = call(*kiln_run, *prepare(tmp_path, model, feeds), "-o", "new/out", "--runs", 3, cwd=tmp_path)
    *tensors, sequence = oracle(model, feeds)
    assert_close([np.load(tmp_path / f"new/out/{name}.npy") for name in (0, 1, 2, 3.0, 3.1)], tensors + sequence)
    assert "float32[2, 3, 2]" in shown and "median of 3" in shown


def test_it_takes_strings_and_types_that_numpy_lacks(tmp_path, kiln_run):
    g = Graph()
    text, half = g.input("text", [4], object), g.input("half", [2], ml_dtypes.bfloat16)
    feeds = {"text": np.array(["", "plain", "é€", "\U0001f600!"]), "half": np.array([1.5, -2], ml_dtypes.bfloat16)}
    model = g.model(g.Identity(text), g.Neg(half))
    call(*kiln_run, *prepare(tmp_path, model, feeds), "-o", ".", cwd=tmp_path)
    assert np.load(tmp_path / "0.npy").tolist() == feeds["text"].tolist()
    assert np.load(tmp_path / "1.npy").view(ml_dtypes.bfloat16).tolist() == [-1.5, 2]


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    folder, g = tmp_path_factory.mktemp("mistakes"), Graph()
    arrays = {"good": normal(2, 3), "wide": normal(2, 4), "double": normal(2, 3, dtype=float)}
    prepare(folder, g.model(g.Neg(g.input("x\x1b[2J", ["n", 3]))), arrays)
    good = (folder / "good.npy").read_bytes()
    (folder / "short.npy").write_bytes(good[:-1])
    (folder / "huge.npy").write_bytes(good.replace(b"(2, 3), }" + b" " * 20, b"(4611686018427387904, 3), }  "))
    (folder / "vast.npy").write_bytes(good.replace(b"(2, 3), }" + b" " * 20, b"(1000000000000000, 3), }     "))
    (folder / "orderless.npy").write_bytes(good.replace(b"fortran_order", b"fortran_ordeR"))

    g = Graph()
    inputs = g.input("text", ["n"], object), g.input("half", ["n"], ml_dtypes.bfloat16)
    tensorkiln.compile(g.model(*map(g.Identity, inputs))).save(folder / "odd.kiln")
    np.save(folder / "text.npy", ["a"])
    np.save(folder / "half.npy", np.ones(1, np.float16))
    text = (folder / "text.npy").read_bytes()
    (folder / "beyond.npy").write_bytes(text[:-1] + b"\x7f")
    (folder / "hollow.npy").write_bytes(
        text.replace(b"<U1", b"<U0").replace(b"(1,), }" + b" " * 9, b"(9999999999,), }")
    )
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.kiln", "float32[n, 3]\nkiln-run: the model takes 1 .npy file, not 0"),
        ("model.kiln wide.npy", "extent of 4"),
        ("model.kiln double.npy", "another dtype"),
        ("model.kiln short.npy", "truncated"),
        ("model.kiln huge.npy", "shape is damaged"),
        ("model.kiln vast.npy", "truncated"),
        ("model.kiln orderless.npy", "header is damaged"),
        ("odd.kiln beyond.npy half.npy", "not Unicode"),
        ("odd.kiln hollow.npy half.npy", "'text': it has another dtype"),
        ("odd.kiln text.npy half.npy", "'half': it has another dtype"),
        ("model.kiln model.kiln", "not a .npy"),
        ("model.kiln absent.npy", "No such file"),
        ("good.npy good.npy", "not a .kiln"),
        ("model.kiln good.npy -o good.npy", "cannot write"),
        ("model.kiln good.npy --runs 0", "positive"),
        ("model.kiln good.npy -o", "needs a value"),
        ("model.kiln good.npy --fast", "unknown option"),
    ],
)
def test_it_says_what_is_wrong(mistakes, kiln_run, arguments, message):
    command, environment = [*kiln_run, *arguments.split()], {"ASAN_OPTIONS": "detect_leaks=0:exitcode=9"}
    done = subprocess.run(command, cwd=mistakes, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr and "\x1b" not in done.stderr
