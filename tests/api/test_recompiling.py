"""A compiled model's pickle, on this CPU and on another."""

import pickle
import platform
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
import tensorkiln
from support import Graph, assert_close, normal, require_tool
from tensorkiln.api import origin
from tensorkiln.runtime import _native
from tensorkiln.runtime.format import Cpu

pytestmark = pytest.mark.skipif(
    not _native.cpu_runs(Cpu.X86_64_V3), reason=f"no hardware with AVX2: {platform.machine()}"
)
X, WEIGHTS = normal(3, 20), normal(20, 30)


def product():
    g = Graph()
    g.nodes.append(onnx.helper.make_node("Identity", [g.MatMul(g.input("x", ["n", 20]), WEIGHTS)], ["inner"]))
    return g.model(g.Relu("inner"))


@pytest.fixture
def on_an_older_cpu(monkeypatch):
    def travel(model):
        data = pickle.dumps(model)
        with monkeypatch.context() as patch:
            patch.setattr(_native, "cpu_runs", lambda cpu: cpu == Cpu.X86_64_V2)
            return pickle.loads(data)

    return travel


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(origin, "_SMALL_BYTES", 0)


@pytest.mark.parametrize("form", ["proto", "bytes", "file with external data"])
def test_on_another_cpu_it_is_compiled_again_with_its_options(form, size, on_an_older_cpu, tmp_path, monkeypatch):
    source = product()
    if form == "bytes":
        source = source.SerializeToString()
    elif form != "proto":
        monkeypatch.chdir(tmp_path)
        onnx.save(source, source := "model.onnx", save_as_external_data=True, location="weights")
    model = tensorkiln.compile(source, dims={"n": 3}, outputs=["inner"], threads=3)
    model.memory_limit = 1 << 20
    monkeypatch.chdir("/")
    relayed = pickle.loads(pickle.dumps(model))
    for file in tmp_path.iterdir():
        file.unlink()

    arrived = on_an_older_cpu(relayed)
    assert (arrived._facts["target"], arrived._threads, arrived.memory_limit) == ("x86-64-v2", 3, 1 << 20)
    assert arrived._signature == model._signature
    assert_close(arrived.run({"x": X})["inner"], X @ WEIGHTS)


def test_a_target_that_was_chosen_is_kept_wherever_it_can_be(on_an_older_cpu):
    for target, expected in (
        (["x86-64-v3", "x86-64-v2"], "x86-64-v3, x86-64-v2"),
        ("x86-64-v3", "x86-64-v2"),
        ("aarch64", "aarch64"),
    ):
        assert on_an_older_cpu(tensorkiln.compile(product(), target=target))._facts["target"] == expected


def test_a_worker_that_cannot_compile_uses_an_image_that_it_can_run(monkeypatch):
    model = tensorkiln.compile(product())
    data = pickle.dumps(model)
    monkeypatch.setattr(_native, "cpu_runs", lambda cpu: True)
    monkeypatch.setitem(sys.modules, "tensorkiln.api.compiling", None)
    assert pickle.loads(data)._facts["target"] == model._facts["target"]


def test_a_file_that_has_changed_is_never_compiled_in_its_place(on_an_older_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "_SMALL_BYTES", 0)
    onnx.save(product(), path := tmp_path / "model.onnx")
    model = tensorkiln.compile(path)
    path.write_bytes(path.read_bytes().replace(WEIGHTS.tobytes(), bytes(WEIGHTS.nbytes)))
    assert on_an_older_cpu(model)._facts["target"] == model._facts["target"]


def test_a_large_source_is_not_kept_in_memory(monkeypatch):
    monkeypatch.setattr(origin, "_SMALL_BYTES", 0)
    data = np.frombuffer(product().SerializeToString(), np.uint8).copy()
    model, watch = tensorkiln.compile(data.data), weakref.ref(data)
    del data
    assert watch() is None
    assert [type(part.obj).__name__ for part in model._origin.parts] == ["mmap"]


def in_python(command, code, *models):
    opening = "import pickle, sys, tensorkiln; feeds, *models = pickle.load(sys.stdin.buffer)\n"
    return subprocess.check_output(
        [*command, sys.executable, "-c", opening + code], input=pickle.dumps([{"x": X}, *models])
    )


def test_on_the_same_cpu_it_needs_no_compiler():
    model = tensorkiln.compile(product())
    code = "sys.stdout.buffer.write(pickle.dumps([models[0].run(feeds), models[0], 'onnx' in sys.modules]))"
    outputs, returned, has_imported = pickle.loads(in_python([], code, model))
    assert not has_imported
    assert_close([*outputs.values(), *returned.run({"x": X}).values()], [*model.run({"x": X}).values()] * 2, 0)


@pytest.mark.long
def test_under_the_emulation_of_a_cpu_without_avx(tmp_path):
    compiled = tensorkiln.compile(product())
    compiled.save(tmp_path / "one.kiln")
    tensorkiln.compile(product(), target=["host", "x86-64-v2"]).save(tmp_path / "two.kiln")
    code = """
def attempt(model):
    try:
        return [*model.run(feeds).values()]
    except tensorkiln.Error as error:
        return str(error)
sys.stdout.buffer.write(pickle.dumps([*map(attempt, models)]))
"""
    models = compiled, *(tensorkiln.load(tmp_path / name) for name in ("two.kiln", "one.kiln"))
    *results, refusal = pickle.loads(in_python([require_tool("qemu-x86_64"), "-cpu", "Nehalem"], code, *models))
    assert_close(results, [[np.maximum(X @ WEIGHTS, 0)]] * 2)
    assert "this CPU cannot run" in refusal
