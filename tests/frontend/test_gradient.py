"""Gradient, against finite differences."""

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_close, normal, run

TRAINING = "ai.onnx.preview.training"


def test_the_gradient_of_a_small_network():
    g = Graph()
    feeds = {"x": normal(2, 2, 5, 5, dtype=float), "w": normal(3, 2, 3, 3, dtype=float), "labels": np.array([2, 0])}
    x, w, labels = (
        g.input(name, ["n", *v.shape[1:]] if name != "w" else v.shape, v.dtype) for name, v in feeds.items()
    )
    features = g.MaxPool(g.Tanh(g.Conv(x, w, pads=[1, 1, 0, 0])), kernel_shape=[2, 2], strides=[2, 2])
    hidden = g.Concat(g.Relu(g.Flatten(features)), g.Sigmoid(g.Gather(g.Flatten(x), [7, 7, -1], axis=1)), axis=1)
    loss = g.SoftmaxCrossEntropyLoss(g.Gemm(hidden, normal(4, 15, dtype=float), transB=1), labels)
    slopes = g.Gradient(w, x, labels, xs=[w, x], zs=[labels], y=loss, domain=TRAINING, outputs=2)
    forward = tensorkiln.compile(g.model(loss))

    def difference(name, index):
        step = np.zeros_like(feeds[name])
        step[index] = 1e-6
        return np.subtract(*(forward.run(feeds | {name: feeds[name] + h})[loss] for h in (step, -step))) / 2e-6

    for name, slope in zip((w, x), run(g.model(*slopes), feeds), strict=True):
        assert_close(slope.ravel(), np.array([difference(name, index) for index in np.ndindex(slope.shape)]), 1e-6)


def test_a_gradient_is_taken_at_its_own_inputs():
    g = Graph()
    inner, unused = g.Exp(g.input("x", [2])), g.input("unused", [3])
    slopes = g.Gradient([3.0, 4.0], unused, xs=[inner, unused], y=g.Mul(inner, inner), domain=TRAINING, outputs=2)
    assert [y.tolist() for y in run(g.model(*slopes), {"x": normal(2), "unused": normal(3)})] == [[6, 8], [0, 0, 0]]


def test_what_cannot_be_differentiated_is_named():
    g = Graph()
    x = g.input("x", [2, 2])
    with pytest.raises(tensorkiln.Error, match=r"cannot differentiate Det node 'volume'"):
        tensorkiln.compile(g.model(g.Gradient(x, xs=[x], y=g.Det(x, name="volume"), domain=TRAINING)))
