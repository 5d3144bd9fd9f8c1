"""Operators as they were before opset 9. ONNX Runtime lacks those before opset 7, so NumPy gives their values."""

import numpy as np
import pytest
from one_node import FIXED, OPEN, Node
from support import assert_close, normal

X = normal(2, 3, 3, 3)


@pytest.mark.parametrize(
    ("op", "function", "shape", "axis", "aligned"),
    [
        ("Add", np.add, (3,), 1, (3, 1, 1)),
        ("Sub", np.subtract, (3,), None, (3,)),
        ("Mul", np.multiply, (2, 3), 0, (2, 3, 1, 1)),
        ("Div", np.divide, (1, 1), 3, ()),
        ("Greater", np.greater, (3, 3), 1, (3, 3, 1)),
    ],
)
def test_broadcast_from_an_axis(op, function, shape, axis, aligned):
    other = normal(*shape)
    assert_close(Node(op, OPEN, FIXED, broadcast=1, axis=axis, opset=6)(X, other), function(X, other.reshape(aligned)))


def test_an_operand_that_does_not_fit_from_its_axis_is_refused():
    Node("Add", OPEN, normal(3, 3), broadcast=1, axis=3, opset=6).refuses(X, match="does not fit from axis 3")


def test_gemm():
    a, b, c = normal(2, 3), normal(4, 3), normal(4)
    assert_close(Node("Gemm", OPEN, b, c, broadcast=1, transB=1, beta=2.0, opset=6)(a), a @ b.T + 2 * c)


def test_a_vector_of_slopes_is_for_the_channels():
    slope = normal(3)
    assert_close(Node("PRelu", OPEN, slope, opset=6)(X), np.where(X < 0, X * slope[:, None, None], X))


@pytest.mark.parametrize(
    ("opset", "shape", "attributes"),
    [
        (1, (3,), {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]}),
        (7, (3,), {"spatial": 0}),
        (7, (3, 3, 3), {"spatial": 0}),
    ],
)
def test_batch_normalization(opset, shape, attributes):
    parameters = abs(normal(4, *shape))
    scale, bias, mean, variance = parameters.reshape(4, *(*shape, 1, 1)[:3])
    node = Node("BatchNormalization", OPEN, *parameters, opset=opset, **attributes)
    assert_close(node(X), (X - mean) / np.sqrt(variance + 1e-5) * scale + bias)


def test_dropout():
    assert_close(Node("Dropout", OPEN, is_test=1, opset=6)(X), X)
    Node("Dropout", OPEN, opset=6).refuses(X, match="is_test=1")


def test_reshape_and_concat_of_opset_one():
    assert_close(Node("Reshape", OPEN, shape=[0, -1], opset=1)(X), X.reshape(2, -1))
    assert_close(Node("Concat", OPEN, X, opset=1)(X), np.concatenate([X, X], 1))
