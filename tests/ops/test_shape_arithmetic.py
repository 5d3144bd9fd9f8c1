"""Extents must stay simple through the idioms that exporters write, or they grow with every layer."""

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node, ints
from support import Graph, assert_agrees, normal
from tensorkiln.compiler.frontend.importer import import_model


def shapes_of(model):
    return [value.shape for value in import_model(model, {}).graph.results]


def test_the_last_row_broadcasts_with_the_whole():
    g = Graph()
    x = g.input("x", ["rows", 3])
    ratio = g.Div(x, g.Slice(x, ints(-1), ints(2**63 - 1), ints(0)))
    model = g.model(x, g.Squeeze(g.Unsqueeze(ratio, ints(1)), ints(1)))
    before, after = shapes_of(model)
    assert before == after
    assert_agrees(model, *({"x": normal(rows, 3)} for rows in (0, 1, 5)))


def test_a_reshape_takes_a_computed_extent_as_it_is():
    g = Graph()
    flat = g.Flatten(g.input("x", ["height", "width", 6]), axis=2)
    length = g.Shape(flat, end=1)
    model = g.model(flat, g.Reshape(flat, g.Concat(length, ints(-1, 2), axis=0)))
    before, after = shapes_of(model)
    assert after == (before[0], 3, 2)
    assert_agrees(model, {"x": normal(2, 5, 6)})


def test_a_zero_copies_an_extent():
    g = Graph()
    x = g.input("x", ["rows", 3])
    given = g.model(g.Reshape(x, g.input("shape", [2], np.int64)))
    assert_agrees(given, {"x": normal(2, 3), "shape": ints(0, -1)})
    borrowed = g.model(g.Reshape(x, g.Shape(g.input("like", ["m", "n"]))))
    assert_agrees(borrowed, *({"x": normal(2, 3), "shape": ints(0, 0), "like": normal(*n)} for n in [(0, 3), (3, 2)]))


@pytest.mark.parametrize("weights", [None, normal(3, 3)])
def test_a_zero_that_is_computed_from_the_input_copies_too(weights):
    g = Graph()
    x = g.input("x", ["rows", 3])
    shape = g.Concat(g.Div(g.Shape(x, end=1), ints(2)), ints(-1), axis=0)
    model = g.model(g.Reshape(x if weights is None else g.MatMul(x, weights), shape))
    assert_agrees(model, *({"x": normal(rows, 3)} for rows in (1, 2, 4)))


def test_a_computed_zero_copies_in_an_empty_tensor():
    g = Graph()
    x = g.input("x", ["rows", 3])
    model = g.model(g.Reshape(x, g.Concat(ints(-1), g.Shape(x, end=1), axis=0)))
    assert_agrees(model, *({"x": normal(rows, 3)} for rows in (0, 2)))


def test_the_mean_of_nothing_is_zero():
    Node("ReduceMean", OPEN, ints(0)).agrees(normal(0, 3))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_backward_slice_to_the_largest_integer_runs_to_the_start(dtype):
    start, end, axis, step = np.array([[-2], [np.iinfo(dtype).max], [0], [-1]], dtype)
    x = np.arange(4)
    assert Node("Slice", OPEN, start, end, axis, step)(x).tolist() == [2, 1, 0]
    at_run_time = Node("Slice", OPEN, start, FIXED, axis, FIXED)
    assert at_run_time(x, end, step).tolist() == [2, 1, 0]
    assert at_run_time(x, end, -step).tolist() == [2, 3]
    assert at_run_time(x, end // end * 9, step).tolist() == []


def test_an_empty_list_of_sizes_splits_evenly():
    Node("Split", OPEN, ints(), outputs=2, opset=13).agrees(normal(4, 3))
