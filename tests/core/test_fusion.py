"""How many kernels the usual patterns take, and that they are right."""

import numpy as np
import pytest
from support import Graph, assert_agrees, kernels_of, normal
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target


def test_conv_batchnorm_add_relu_is_one_kernel():
    g = Graph()
    x, skip = g.input("x", ["n", 8, 9, 9]), g.input("skip", ["m", 12, 9, 9])
    y = g.Conv(x, normal(12, 8, 3, 3), pads=[1] * 4)
    y = g.BatchNormalization(y, *(normal(12, seed=n) for n in range(3)), np.abs(normal(12)))
    model = g.model(g.Relu(g.Add(y, skip)))
    assert kernels_of(model) == ["conv"]
    batches = [(2, 2), (1, 3), (3, 1)]
    assert_agrees(model, *({"x": normal(m, 8, 9, 9), "skip": normal(n, 12, 9, 9)} for m, n in batches))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_an_epilogue_follows_broadcasts_that_show_only_at_run_time(dtype):
    g, weights = Graph(), (normal(5, 20) * 9).astype(dtype)
    y = g.MatMul(g.input("x", ["a", "b", 5], dtype), weights)
    model = g.model(g.Sub(g.Add(y, g.input("p", ["c", "d", 20], dtype)), g.input("q", ["e", 1, 20], dtype)))
    assert kernels_of(model) == ["matmul"]
    shapes = [
        [(2, 7, 5), (2, 7, 20), (2, 1, 20)],
        [(1, 1, 5), (1, 4, 20), (3, 1, 20)],
        [(1, 3, 5), (2, 1, 20), (1, 1, 20)],
    ]
    cases = (
        {name: (normal(*shape) * 9).astype(dtype) for name, shape in zip("xpq", case, strict=True)} for case in shapes
    )
    assert_agrees(model, *cases)


def spelt_gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


@pytest.mark.parametrize("gelu", [spelt_gelu, lambda g, x: g.Gelu(x)])
def test_matmul_bias_gelu_is_one_kernel(gelu):
    g = Graph()
    model = g.model(gelu(g, g.Add(g.MatMul(g.input("x", ["n", "length", 24]), normal(24, 40)), normal(40))))
    assert kernels_of(model) == ["matmul"]
    assert_agrees(model, {"x": normal(2, 7, 24)})


def test_a_spelt_out_layer_norm_is_one_kernel():
    g = Graph()
    x = g.input("x", ["n", 50])
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5))
    model = g.model(g.Add(g.Mul(g.Div(centred, deviation), normal(50)), normal(50, seed=1)))
    assert kernels_of(model) == ["reduce"]
    assert_agrees(model, {"x": normal(3, 50) + 10})


def test_a_shape_chain_takes_no_kernel():
    g = Graph()
    x = g.input("x", ["n", "length", 12])
    extents = [g.Unsqueeze(g.Gather(g.Shape(x), axis), [0]) for axis in (0, 1)]
    model = g.model(g.Reshape(g.Relu(x), g.Concat(*extents, [3, 4], axis=0)))
    assert kernels_of(model) == ["map"]  # The Relu.
    assert_agrees(model, {"x": normal(2, 5, 12)}, {"x": normal(1, 1, 12)})


def test_the_parts_of_a_concat_are_written_in_place():
    g = Graph()
    x = g.input("x", ["n", 8, 5, 5])
    model = g.model(g.Concat(*(g.Relu(g.Conv(x, normal(n, 8, 1, 1))) for n in (16, 5)), axis=1))
    assert kernels_of(model) == ["conv", "conv"]
    assert_agrees(model, {"x": normal(2, 8, 5, 5)})


def test_repeated_layers_share_their_code():
    g = Graph()
    y = g.input("x", ["n", 16])
    for layer in range(5):
        y = g.Mul(g.Relu(g.MatMul(y, normal(16, 16, seed=layer))), 0.1 + layer)
    program = Compilation(model := g.model(y), host_target()).program
    assert (len(program.launches), len(program.kernels)) == (5, 1)
    assert_agrees(model, {"x": normal(3, 16)})


def test_layers_whose_lengths_have_other_symbols_share_their_code():
    g = Graph()
    a, b = g.input("a", ["m", "n"]), g.input("b", ["p", "q"])
    model = g.model(*(g.MatMul(x, g.Transpose(x)) for x in (a, b)))
    compilation = Compilation(model, host_target())
    assert compilation.listing("kernels").count("fma(") < 1.5 * Compilation(
        g.model(g.MatMul(a, g.Transpose(a))), host_target()
    ).listing("kernels").count("fma(")
    assert_agrees(model, {"a": normal(3, 20), "b": normal(37, 5)})


def test_common_subexpressions_and_dead_code_leave_no_kernel():
    g = Graph()
    x, w = g.input("x", ["n", 8]), normal(8, 8)
    g.Softmax(x)
    assert kernels_of(g.model(g.Add(g.MatMul(x, w), g.MatMul(x, g.Transpose(g.Transpose(w)))))) == ["matmul"]


def exported_group_norm(g, x):
    grouped = g.InstanceNormalization(g.Reshape(x, [0, 4, -1]), normal(4), normal(4, seed=1))
    return g.Mul(g.Reshape(grouped, g.Shape(x)), normal(20, 1, 1))


@pytest.mark.parametrize(
    "norm",
    [
        exported_group_norm,
        lambda g, x: g.GroupNormalization(x, normal(20), normal(20, seed=1), num_groups=4),
        lambda g, x: g.InstanceNormalization(x, normal(20), normal(20, seed=1)),
    ],
)
def test_a_norm_between_convolutions_keeps_the_image_channels_last(norm):
    g = Graph()
    x = g.Conv(g.input("x", ["n", 3, "h", "w"]), normal(20, 3, 1, 1), normal(20))
    model = g.model(g.Conv(norm(g, x), normal(8, 20, 1, 1)))
    stored = [node.output for node in Compilation(model, host_target()).graph.nodes[1:-2] if node.outputs]
    images = [value for value in stored if len(value.tensor.size.leaves) == 3]
    assert [value.innermost for value in images] == [1]
    assert_agrees(model, {"x": normal(2, 3, 9, 14)}, {"x": normal(1, 3, 1, 3)})
