"""The templates for direct, Winograd and depthwise convolution, and for pooling."""

import random

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_agrees, assert_close, kernels_of, normal, oracle, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import find_targets


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(n, marks=pytest.mark.long) for n in range(24, 200))])
def test_random_convolution(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 5, 12])
    channels, features = rng.choice([(1, 1), (1, 1), (1, 2), (3, 17), (8, 24), (19, 5)])
    kernel, strides, dilations = ([rng.choice(c) for _ in range(rank)] for c in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2]))
    sizes = [rng.randint(9, 14) for _ in range(rank)]
    g, filters = Graph(), normal(features * groups, channels, *kernel)
    is_open, is_constant = rng.random() < 0.5, rng.random() < 0.8
    x = g.input("x", ["n", channels * groups, *(f"d{axis}" if is_open else n for axis, n in enumerate(sizes))])
    w = filters if is_constant else g.input("w", filters.shape)
    pads = [rng.choice([0, 0, 1, 3]) for _ in range(2 * rank)]
    y = g.Conv(x, w, normal(len(filters)), group=groups, strides=strides, dilations=dilations, pads=pads)
    shapes = [(2, channels * groups, *sizes), (1, channels * groups, *(n + 11 * is_open for n in sizes))]
    assert_agrees(g.model(y), *({"x": normal(*shape)} | ({} if is_constant else {"w": filters}) for shape in shapes))


def residual_3x3(size, channels=17, features=35, pads=(1, 1, 1, 1)):
    g = Graph()
    x = g.Relu(g.input("x", ["n", channels, *size]))
    return g.model(g.Add(g.Conv(x, normal(features, channels, 3, 3), pads=pads), normal(features, 1, 1)))


def weight_bytes(model, favor):
    return Compilation(model, find_targets("host", favor)[0]).program.weights.size


@pytest.mark.parametrize(("size", "growth"), [((14, 15), 36 / 9), ((7, 7), 16 / 9), ((2, 2), 0)])
def test_winograd_is_chosen_by_the_size_of_the_image(size, growth):
    model = residual_3x3(size, 32, 96)
    assert weight_bytes(model, "speed") / weight_bytes(model, "size") == pytest.approx(1 + growth, rel=0.02)
    assert_agrees(model, {"x": normal(3, 32, *size)})


@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 2, 0, 0)])
def test_winograd_at_any_size(pads):
    sizes = [(0, 5, 5), (1, 3, 3), (1, 4, 9), (2, 13, 6), (1, 41, 38)]
    assert_agrees(residual_3x3("hw", pads=pads), *({"x": normal(n, 17, h, w)} for n, h, w in sizes))


def windows_of(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-5), ("high", 5e-3)])
@pytest.mark.parametrize("side", [7, 18])
def test_winograd_keeps_a_fill_value_to_the_windows_that_hold_it(precision, tolerance, side):
    g, w = Graph(), normal(70, 65, 3, 3)
    model = tensorkiln.compile(g.model(g.Conv(g.input("x", [1, 65, side, side]), w, pads=[1] * 4)), precision=precision)
    for fill, place in [
        (-1e9, np.s_[:, :, :, 3]),
        (3e4, np.s_[:, 7, 4, 4]),
        (1e36, np.s_[:, :, 2:, 5:]),
        (0, np.s_[:, :, 2:]),
    ]:
        x = normal(1, 65, side, side)
        x[place] = fill
        windows = windows_of(x.astype(np.float64))
        (result,) = model.run({"x": x}).values()
        error = np.abs(result - np.einsum("ncyxij,fcij->nfyx", windows, w, optimize=True))
        assert (error <= tolerance * np.sqrt(w[0].size) * np.abs(windows).max((1, 4, 5))[:, None]).all()


def test_winograd_with_a_weight_that_is_not_finite():
    g, w = Graph(), normal(16, 16, 3, 3)
    w[3, 2, 1, 1] = np.inf
    assert_agrees(g.model(g.Conv(g.input("x", [1, 16, 16, 16]), w, pads=[1] * 4)), {"x": normal(1, 16, 16, 16)})


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_winograd_does_not_spread_what_is_not_finite(special):
    g, x = Graph(), normal(1, 16, 16, 16)
    model = g.model(g.Conv(g.input("x", x.shape), normal(16, 16, 3, 3), pads=[1] * 4))
    x[0, 3, 5, 6] = special
    (result,) = run(model, {"x": x})
    assert (~np.isfinite(result)).sum() == 9 * 16
    assert_close([result], oracle(model, {"x": x}))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (13, 1, 6)])
def test_pooling_after_a_convolution(op, kernel, stride, pad):
    g = Graph()
    x = g.Conv(g.input("x", ["n", 3, "h", "w"]), normal(21, 3, 1, 1))
    y = getattr(g, op)(x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4, ceil_mode=1)
    assert_agrees(g.model(y), {"x": normal(2, 3, 9, 31)}, {"x": normal(1, 3, 2, 2)})


@pytest.mark.parametrize(("channels", "groups", "size"), [(3, 1, 9), (6, 2, 9), (8, 2, 9), (8, 8, 9), (34, 1, 13)])
@pytest.mark.parametrize("w_zero", [np.uint8(2), np.int8(0)])
def test_integer_convolutions_are_exact(channels, groups, size, w_zero):
    rng, g = np.random.default_rng(0), Graph()
    x = rng.choice([0, 255, 77], (2, channels, size, size)).astype(np.uint8)
    w = rng.choice([127, 128, *[64, 192, 255, 0] * 40], (24, channels // groups, 3, 3)).astype(w_zero.dtype)
    window = {"pads": [1] * 4, "group": groups}
    (result,) = run(
        g.model(g.ConvInteger(g.input("x", ["n", *x.shape[1:]], np.uint8), w, np.uint8(5), w_zero, **window)), {"x": x}
    )
    # Sums this short are exact in float32, where ONNX Runtime does not saturate.
    g = Graph()
    (exact,) = oracle(g.model(g.Conv(x - np.float32(5), w - np.float32(w_zero), **window)), {})
    np.testing.assert_array_equal(result, exact)


@pytest.mark.parametrize(
    ("links", "kernel", "stride", "dilation"), [("wdn", 3, 1, 1), ("wdn", 3, 2, 1), ("wd", 5, 1, 2), ("dn", 2, 3, 1)]
)
def test_a_depthwise_convolution_runs_with_its_pointwise_neighbours(links, kernel, stride, dilation):
    g = Graph()
    x = g.Conv(g.input("x", ["n", 3, "h", "w"]), normal(20 if "w" in links else 68, 3, 3, 3), pads=[1] * 4)
    y = g.Relu(g.Conv(x, normal(68, 20, 1, 1), normal(68))) if "w" in links else x
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [kernel // 2 * dilation] * 4}
    y = g.Relu(g.Conv(y, normal(68, 1, kernel, kernel), normal(68), group=68, **window))
    y = g.Conv(y, normal(20, 68, 1, 1)) if "n" in links else y
    model = g.model(g.Add(y, x) if (links, stride) == ("wdn", 1) else y)
    assert kernels_of(model) == ["conv", "chain"]
    compiled = tensorkiln.compile(model, threads=3)
    for feeds in ({"x": normal(n, 3, h, w)} for n, h, w in [(1, 1, 1), (2, 5, 9), (1, 61, 47), (3, 20, 150)]):
        assert_close(list(compiled.run(feeds).values()), oracle(model, feeds))


@pytest.mark.parametrize("size", [(7, 7), "hw"])
def test_a_window_far_larger_than_its_input_takes_only_the_taps_that_exist(size):
    g = Graph()
    model = g.model(g.AveragePool(g.input("x", [1, 8, *size]), kernel_shape=[99, 99], strides=[99, 99], ceil_mode=1))
    assert "kernel=[99" not in Compilation(model, find_targets("host")[0]).listing("graph")
    assert_agrees(model, {"x": normal(1, 8, 7, 7)})
