"""The compile cache gives what a compilation would, or stays out of the way."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest
import tensorkiln
from support import Graph, normal
from tensorkiln.api import cache, compilation, compiling

X = {"x": normal(2, 300)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSORKILN_CACHE_MB")
    monkeypatch.setattr(compiling, "has_custom_operators", lambda: False)  # Other tests define some.
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    made, original = [], compilation.Compilation
    monkeypatch.setattr(compilation, "Compilation", lambda *args, **kw: made.append(1) or original(*args, **kw))
    return made


def scaling(factor, rows=1):
    g = Graph()
    return g.model(g.Mul(g.input("x", ["n", 300]), np.full((rows, 1, 300), factor, np.float32) + normal(300)))


def result(source, **options):
    return next(iter(tensorkiln.compile(source, **options).run(X).values()))


def test_a_second_compilation_is_a_read(folder, compilations):
    model = scaling(2)
    np.testing.assert_array_equal(result(model), result(model, threads=1))
    assert len(compilations) == 1
    assert folder.stat().st_mode & 0o077 == 0 or os.name == "nt"


def test_paths_may_hold_any_character(folder, compilations, monkeypatch):
    (home := folder.parent / "模型é").mkdir()
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(home / "cache"))
    (home / "模型é.onnx").write_bytes(scaling(2, rows=200).SerializeToString())
    expected = result(home / "模型é.onnx")
    tensorkiln.compile(home / "模型é.onnx").save(path := home / "模型é.kiln")
    assert len(compilations) == 1
    loaded = tensorkiln.load(path)
    loaded.save(path)
    for model in (loaded, tensorkiln.load(path)):
        np.testing.assert_array_equal(*model.run(X).values(), expected)


def test_other_options_and_another_compiler_miss(folder, compilations, monkeypatch):
    model = scaling(2)
    for options in ({}, {"dims": {"n": 2}}, {"favor": "size"}, {"target": "aarch64"}):
        tensorkiln.compile(model, **options)
    monkeypatch.setattr(cache, "compiler_digest", lambda: "another")
    tensorkiln.compile(model)
    assert len(compilations) == 5


def test_other_outputs_miss(folder):
    g = Graph()
    model = g.model(g.Neg(inner := g.Relu(g.input("x", ["n", 300]))))
    np.testing.assert_array_equal(result(model), -result(model, outputs=[inner]))


def test_changed_external_data_misses(folder, tmp_path):
    onnx.save(scaling(2), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    assert result(path).any()
    (tmp_path / "weights").write_bytes(bytes(1200))
    assert not result(path).any()


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-99], lambda x: x[:-99] + b"oops" + x[-95:]])
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    expected = result(model := scaling(2))
    (entry,) = folder.glob("*.kiln")
    entry.write_bytes(damage(entry.read_bytes()))
    np.testing.assert_array_equal([result(model), result(model)], [expected, expected])
    assert len(compilations) == 2


def test_the_entries_used_last_are_kept_within_the_limit(folder, compilations, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_MB", "1")
    first, second, third = (scaling(factor, rows=350) for factor in range(3))
    for model in (first, second, first, third, first):
        tensorkiln.compile(model)
    assert (len(compilations), len(list(folder.glob("*.kiln")))) == (3, 2)


def test_it_can_be_turned_off(folder, monkeypatch):
    tensorkiln.compile(scaling(2), cache=False)
    monkeypatch.setenv("TENSORKILN_CACHE_MB", "0")
    tensorkiln.compile(scaling(2))
    assert not folder.exists()


@pytest.mark.posix
def test_a_folder_that_others_can_write_to_is_used_only_if_trusted(folder, caplog, monkeypatch):
    folder.mkdir()
    folder.chmod(0o777)
    assert result(scaling(2)).any() and result(scaling(3)).any()
    assert not list(folder.iterdir())
    assert caplog.text.count("TENSORKILN_CACHE_TRUST=1") == 1
    monkeypatch.setenv("TENSORKILN_CACHE_TRUST", "1")
    result(scaling(2))
    assert list(folder.glob("*.kiln"))


def test_a_folder_that_cannot_be_made_costs_nothing(folder):
    folder.write_text("a file")
    assert result(scaling(2)).any()


def test_an_entry_under_another_name_is_not_believed(folder):
    expected = [result(scaling(factor)) for factor in (2, 3)]
    first, second = folder.glob("*.kiln")
    second.write_bytes(first.read_bytes())
    np.testing.assert_array_equal([result(scaling(factor)) for factor in (2, 3)], expected)


def test_damaged_records_change_nothing(folder, tmp_path):
    onnx.save(scaling(2), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    expected = result(path)
    for record in folder.glob("*.cached"):
        record.write_bytes(record.read_bytes().replace(b"weights", b"nothing")[:-1])
    np.testing.assert_array_equal(result(path), expected)
    (tmp_path / "weights").write_bytes(bytes(1200))
    assert not result(path).any()


def test_a_file_that_changes_during_its_compilation_is_not_kept(folder, tmp_path, monkeypatch):
    onnx.save(scaling(2), path := tmp_path / "model.onnx")
    with monkeypatch.context() as patch:
        build = compilation.build
        patch.setattr(compilation, "build", lambda *args, **kw: onnx.save(scaling(3), path) or build(*args, **kw))
        tensorkiln.compile(path)
    onnx.save(scaling(2), path)
    np.testing.assert_array_equal(result(path), result(scaling(2), cache=False))


def test_what_a_killed_process_left_is_removed(folder):
    folder.mkdir(0o700)
    for name in (".old.part", ".new.part", "notes.txt"):
        (folder / name).touch()
    for name in (".old.part", "notes.txt"):
        os.utime(folder / name, (0, 0))
    result(scaling(2))
    assert {file.name for file in folder.iterdir() if ".cached" not in file.name} == {".new.part", "notes.txt"}


@pytest.mark.posix
def test_another_ptxas_or_numba_misses(tmp_path, monkeypatch):
    from tensorkiln.runtime.digests import compiler_digest

    monkeypatch.syspath_prepend(tmp_path)
    before = compiler_digest.__wrapped__()
    (tmp_path / "numba_cuda-9.9.dist-info").mkdir()
    assert compiler_digest.__wrapped__() != before
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "ptxas").touch(0o755)
    before = compiling._assembler("cuda")
    (tmp_path / "ptxas").write_text("newer")
    assert compiling._assembler("cuda") != before


HEAVY = "[x for x in sys.modules if x.startswith(('onnx', 'ml_dtypes', 'tensorkiln.compiler', 'tensorkiln.targets'))]"
STARTS = {
    "compile": "tensorkiln.compile(sys.argv[1])",
}


def python(program, *arguments):
    command = [sys.executable, "-c", f"import sys, tensorkiln; {program}", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("start", STARTS)
def test_a_hit_imports_no_compiler(folder, tmp_path, start):
    onnx.save(scaling(2), path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    tensorkiln.InferenceSession(path)
    tensorkiln.compile(path, dims={}, shapes={})
    tensorkiln.compile(path)
    assert python(f"{STARTS[start]}; print({HEAVY})", path).communicate()[0].splitlines()[-1] == "[]"


@pytest.mark.posix
def test_processes_that_start_together_compile_once(folder, tmp_path):
    onnx.save(scaling(2), path := tmp_path / "model.onnx")
    program = f"{STARTS['compile']}; print('tensorkiln.api.compilation' in sys.modules)"
    processes = [python(program, path) for _ in range(3)]
    assert sorted(process.communicate()[0].strip() for process in processes) == ["False", "False", "True"]


def test_a_long_compilation_says_so(monkeypatch, caplog):
    tensorkiln.compile(scaling(2))
    assert not caplog.text
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0)
    build = compilation.build
    monkeypatch.setattr(compilation, "build", lambda *args, **options: time.sleep(0.3) or build(*args, **options))
    tensorkiln.compile(scaling(2))
    assert "still compiling" in caplog.text


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_compilation_can_compile():
    is_over = threading.Event()

    def compile_all_along():
        while not is_over.is_set():
            tensorkiln.compile(scaling(2))

    thread = threading.Thread(target=compile_all_along)
    thread.start()
    try:
        for attempt in range(8):
            time.sleep(0.007 * attempt)
            child = multiprocessing.get_context("fork").Process(target=result, args=[scaling(3)], daemon=True)
            child.start()
            child.join(120)
            assert child.exitcode == 0
    finally:
        is_over.set()
        thread.join()
