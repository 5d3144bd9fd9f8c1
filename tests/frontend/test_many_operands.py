"""Nodes with very many operands, each with open dims of its own."""

import numpy as np
import pytest
from support import Graph, assert_agrees, normal
from tensorkiln.compiler.frontend.importer import import_model


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.long)])
def test_a_concat(count):
    g = Graph()
    model = g.model(g.Relu(g.Concat(*(g.input(f"x{n}", [None, 3]) for n in range(count)), axis=0)))
    assert len(import_model(model, {}).graph.results[0].shape[0].terms) < 50
    assert_agrees(model, {f"x{n}": normal(n % 3, 3, seed=n) for n in range(count)})


def test_a_sum_that_may_broadcast_each():
    g = Graph()
    model = g.model(g.Sum(*(g.input(f"x{n}", [None, 3]) for n in range(24))))
    assert_agrees(model, {f"x{n}": normal(4 if n % 5 else 1, 3, seed=n) for n in range(24)})


def test_a_split_by_fed_sizes():
    g = Graph()
    model = g.model(*g.Split(g.input("x", [None]), g.input("sizes", [12], np.int64), outputs=12))
    assert_agrees(model, {"x": normal(12), "sizes": np.arange(12) % 3})


def test_an_einsum():
    g = Graph()
    equation = ",".join(["ab", "bc", "cd", "da"] * 300) + "->a"
    model = g.model(g.Einsum(*[g.input("x", ["n", "n"])] * 1200, equation=equation))
    assert_agrees(model, {"x": 1 + normal(3, 3) / 2000}, tolerance=1e-3)
