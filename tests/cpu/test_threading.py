"""Threads change how long a run takes, and nothing else."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, normal
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

FEEDS = {"x": normal(3, 3, 45, 45)}


@pytest.fixture(scope="module")
def network():
    """It has every template, and each kind of generic reduction."""
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["n", 3, "h", "w"]), normal(32, 3, 3, 3) / 5))
    x = g.Conv(g.Conv(x, normal(32, 32, 3, 3) / 17), normal(32, 1, 3, 3) / 3, group=32)
    tokens = g.Transpose(g.Reshape(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), [0, 32, -1]), perm=[0, 2, 1])
    tokens = g.LayerNormalization(tokens, normal(32) / 3)
    mixed = g.MatMul(g.Softmax(g.MatMul(tokens, g.Transpose(tokens, perm=[0, 2, 1]))), tokens)
    return g.model(g.Gelu(g.MatMul(mixed, normal(32, 50))), g.ReduceL1(x), g.ReduceMean(mixed, [1]))


@pytest.fixture(scope="module")
def saved(network, tmp_path_factory):
    tensorkiln.compile(network).save(path := tmp_path_factory.mktemp("threads") / "network.kiln")
    return path


def bits(model):
    return [array.tobytes() for array in model.run(FEEDS).values()]


def test_the_bits_are_the_same_on_any_number_of_threads(saved):
    one, two, five = (bits(tensorkiln.load(saved, threads=threads)) for threads in (1, 2, 5))
    assert one == two == five


def test_fusion_changes_only_the_rounding(network, saved):
    unfused = Compilation(network, host_target(), fusion=False).model()
    assert_close(list(tensorkiln.load(saved).run(FEEDS).values()), list(unfused.run(FEEDS).values()))


def test_many_callers_share_one_model(saved):
    model = tensorkiln.load(saved, threads=2)
    with ThreadPoolExecutor(6) as callers:
        assert list(callers.map(bits, [model] * 24)) == [bits(model)] * 24


@pytest.mark.posix
def test_a_forked_child_can_run(saved):
    model = tensorkiln.load(saved, threads=3)
    expected = bits(model)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(bits(model) != expected))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_run_releases_the_gil():
    """With no switching by time, the other thread can start counting only where this one lets go."""
    g = Graph()
    model = tensorkiln.compile(g.model(g.MatMul(x := g.input("x", [500, 500]), x)), threads=1)
    model.run(feeds := {"x": np.ones((500, 500), np.float32)})
    go, seen, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: go.wait() and seen.append(True))
    other.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(model.run(feeds) and seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()
