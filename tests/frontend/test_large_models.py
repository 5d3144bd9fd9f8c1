"""The paths that only large models take, with their thresholds lowered."""

import mmap

import numpy as np
import pytest
import tensorkiln
from devices import Device
from support import Graph, assert_agrees, assert_close, normal, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.lowering import arena, weights
from tensorkiln.runtime.pages import release_file_pages
from tensorkiln.targets.llvm import units
from tensorkiln.targets.registry import host_target


def skip_connections(layers):
    g = Graph()
    x = g.input("x", ["n", 8])
    for phase in range(2):
        kept = [x]
        for layer in range(layers):
            widths = (8, 12, 12)[layer % 3], (8, 12, 12)[(layer + 1) % 3]
            kept.append(g.Tanh(g.MatMul(kept[-1], normal(*widths, seed=phase * layers + layer))))
        x = g.MatMul(
            g.Concat(*(g.Softmax(g.Add(y, g.ReduceMax(kept[-1]))) for y in kept[1:]), axis=1),
            normal(32 * layers // 3, 8),
        )
    return g.model(x)


def test_a_crowded_arena(monkeypatch):
    monkeypatch.setattr(arena, "_CROWD", 2)
    assert_agrees(skip_connections(6), {"x": normal(1, 8)}, {"x": normal(37, 8)}, tolerance=1e-4)


@pytest.fixture
def plain_host(monkeypatch):
    monkeypatch.setattr(units, "_MAX_OPTIMISED_HOST", 10)


def varied():
    """With tasks, messages, library calls on 32-bit Arm, and a kernel that two layers share."""
    g = Graph()
    x, y, rows = g.input("x", ["n", 24]), g.input("y", ["m", 24]), g.input("rows", ["k"], np.int64)
    picked = [g.Gather(g.Softmax(z), g.Div(rows, g.Shape(z, end=1))) for z in (x, y)]
    return g.model(g.Floor(g.Mul(g.ReduceMax(g.Concat(*picked, axis=1), [1]), 100.0)), g.Tanh(x), g.Erf(y))


FEEDS = {"x": normal(5, 24), "y": normal(900, 24), "rows": np.array([0, 7, 24])}


@pytest.mark.usefixtures("plain_host")
def test_a_host_program_that_is_not_optimised_runs_and_reports_errors():
    model = tensorkiln.compile(varied())
    assert_close(list(model.run(FEEDS).values()), oracle(varied(), FEEDS))
    with pytest.raises(tensorkiln.Error, match=r"Gather node .* index 5 is out of range"):
        model.run(FEEDS | {"rows": [25]})


@pytest.mark.usefixtures("plain_host")
@pytest.mark.parametrize(("target", "architecture"), [("aarch64", "aarch64"), ("armv7", "arm")])
def test_units_are_linked_for_other_cpus(target, architecture):
    with Device(architecture) as device:
        assert_close(device.run(tensorkiln.compile(varied(), target=target), FEEDS), oracle(varied(), FEEDS))


def test_weights_that_are_dropped_as_they_are_written_can_be_written_again(monkeypatch):
    monkeypatch.setattr(weights, "_HELD_FREELY", -1)
    g, feeds = Graph(), {"x": normal(3, 600)}
    model = g.model(g.MatMul(g.input("x", ["n", 600]), normal(600, 500)))
    compilation = Compilation(model, host_target())
    for _ in range(2):
        assert_close(list(compilation.model().run(feeds).values()), oracle(model, feeds))


def test_memory_that_the_caller_mapped_keeps_its_contents():
    array = np.frombuffer(mmap.mmap(-1, 2 << 20, access=mmap.ACCESS_COPY), np.uint8)
    array[:] = 7
    release_file_pages(np.frombuffer(array.data.toreadonly(), np.uint8))
    assert array.min() == 7
