"""The compile cache gives what a compilation would, or stays out of the way."""

import numpy as np
import onnx
import pytest
import tensorkiln
from support import Graph, normal
from tensorkiln.api import cache, compiling

X = {"x": normal(2, 300)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSORKILN_CACHE_MB")
    monkeypatch.setattr(cache, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(compiling, "has_custom_operators", lambda: False)  # Other tests define some.
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    made, original = [], compiling.Compilation
    monkeypatch.setattr(compiling, "Compilation", lambda *args, **options: made.append(1) or original(*args, **options))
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
    assert folder.stat().st_mode & 0o077 == 0


def test_other_options_and_another_compiler_miss(folder, compilations, monkeypatch):
    model = scaling(2)
    for options in ({}, {"dims": {"n": 2}}, {"favor": "size"}, {"target": "aarch64"}):
        tensorkiln.compile(model, **options)
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "another")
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


def test_a_damaged_entry_is_replaced(folder, compilations):
    expected = result(model := scaling(2))
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    np.testing.assert_array_equal([result(model), result(model)], [expected, expected])
    assert len(compilations) == 2


def test_the_entries_used_last_are_kept_within_the_limit(folder, compilations, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE_MB", "1")
    first, second, third = (scaling(factor, rows=350) for factor in range(3))
    for model in (first, second, first, third, first):
        tensorkiln.compile(model)
    assert (len(compilations), len(list(folder.iterdir()))) == (3, 2)


def test_it_can_be_turned_off(folder, monkeypatch):
    tensorkiln.compile(scaling(2), cache=False)
    monkeypatch.setenv("TENSORKILN_CACHE_MB", "0")
    tensorkiln.compile(scaling(2))
    assert not folder.exists()


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert result(scaling(2)).any()
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made_costs_nothing(folder):
    folder.write_text("a file")
    assert result(scaling(2)).any()
