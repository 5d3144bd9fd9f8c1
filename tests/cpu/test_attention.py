"""Attention becomes one kernel however it is spelt, and stays apart where its weights are needed."""

import numpy as np
import pytest
from checked import CheckedModel
from support import Graph, assert_agrees, assert_close, kernels_of, normal, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.cpu.attention import prompts
from tensorkiln.targets.registry import find_targets, host_target

SIZES = [(1, 1, 1), (2, 5, 17), (1, 31, 16), (1, 50, 70), (2, 1, 45)]


def inputs(g, heads=3, shared=3):
    shapes = [heads, "m", 10], [shared, "n", 10], [shared, "n", 20]
    return [g.input(name, ["b", *shape]) for name, shape in zip("qkv", shapes, strict=True)]


def feeds(b, m, n, heads=3, shared=3):
    return {"q": normal(b, heads, m, 10), "k": normal(b, shared, n, 10), "v": normal(b, shared, n, 20)}


def scores(g, q, k):
    return g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))


def added_mask(g, s, mask):
    return g.Softmax(g.Add(g.Div(s, 3.0), g.Where(mask, 0.0, -1e9)))


def selected_mask_with_empty_rows(g, s, mask):
    weights = g.Softmax(g.Where(mask, s, -np.inf))
    return g.Where(g.IsNaN(weights), 0.0, weights)


def capped(g, s, mask):
    return g.Softmax(g.Where(mask, g.Mul(g.Tanh(g.Mul(s, 0.1)), 10.0), -1e4))


@pytest.mark.parametrize("spelling", [added_mask, selected_mask_with_empty_rows, capped])
def test_masked_attention(spelling):
    g = Graph()
    (q, k, v), mask = inputs(g), g.input("mask", ["b", 1, "m", "n"], bool)
    model = g.model(g.MatMul(spelling(g, scores(g, q, k), mask), v))
    assert [kind for kind in kernels_of(model) if kind != "map"] == ["attention"]
    cases = [feeds(b, m, n) | {"mask": normal(b, 1, m, n) > -0.5} for b, m, n in SIZES]
    cases[1]["mask"][:, :, 2] = False
    assert_agrees(model, *cases)


def test_heads_that_are_reshaped_around_the_mask():
    g = Graph()
    q, k, v = g.input("q", [6, "m", 10]), g.input("k", [6, 10, 9]), g.input("v", [6, 9, 20])
    masked = g.Add(g.Reshape(g.MatMul(q, k), [2, 3, -1, 9]), normal(2, 1, 1, 9))
    model = g.model(g.MatMul(g.Softmax(g.Reshape(masked, [6, -1, 9])), v))
    assert kernels_of(model) == ["attention"]
    assert_agrees(model, {"q": normal(6, 7, 10), "k": normal(6, 10, 9), "v": normal(6, 9, 20)})


def test_grouped_heads():
    g = Graph()
    q, *shared = inputs(g, heads=6, shared=2)
    k, v = (g.Expand(g.Unsqueeze(x, [2]), [1, 1, 3, 1, 1]) for x in shared)
    k, v = (g.Reshape(x, [0, 6, -1, width]) for x, width in ((k, 10), (v, 20)))
    model = g.model(g.MatMul(g.Softmax(scores(g, q, k)), v))
    assert kernels_of(model) == ["attention"]
    assert_agrees(model, *(feeds(*size, heads=6, shared=2) for size in SIZES))


def test_no_keys_give_zeros_and_a_nan_stays_in_its_row():
    g = Graph()
    q, k, v = inputs(g)
    spoilt = feeds(1, 8, 20)
    spoilt["q"][0, 1, 4, 2] = np.nan
    assert_agrees(g.model(g.MatMul(g.Softmax(scores(g, q, k)), v)), feeds(1, 4, 0), feeds(1, 1, 0), spoilt)


def test_weights_that_are_an_output_are_still_given():
    g = Graph()
    q, k, v = inputs(g)
    weights = g.Softmax(scores(g, q, k))
    model = g.model(g.MatMul(weights, v), weights)
    assert "attention" not in kernels_of(model)
    assert_agrees(model, feeds(2, 5, 17))


def language_model_attention(heads=7):
    """All the heads share their keys, and a row whose softmax is NaN gives zeros, as in PyTorch."""
    g = Graph()
    q, bias = g.input("q", [1, heads, "m", 24]), g.input("bias", ["m", "n"])
    k, v = (g.Expand(g.input(name, [1, 1, "n", width]), [1, heads, 1, 1]) for name, width in (("k", 24), ("v", 32)))
    weights = g.Softmax(g.Add(scores(g, q, k), bias))
    return g.model(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v))


def windowed(m, n, span, penalty, heads=7):
    distance = np.arange(n - m, n)[:, None] - np.arange(n)
    bias = np.where((distance >= 0) & (distance < span), 0, penalty).astype(np.float32)
    return {"q": normal(1, heads, m, 24), "k": normal(1, 1, n, 24), "v": normal(1, 1, n, 32), "bias": bias}


def masked_cases(m, n):
    """Behind the mask lie keys and values that must still show, and some rows are masked whole."""
    lowest = np.finfo(np.float32).min
    cases = [windowed(m, n, span, penalty) for span, penalty in ((n, lowest), (70, -np.inf), (70, -1e4))]
    for penalty in (lowest, -np.inf):
        cases.append(windowed(m, n, 70, penalty))
        cases[-1]["bias"][m // 2] = penalty
    for name, spoiler in (("k", np.nan), ("k", 1e5), ("v", np.inf), ("q", np.inf)):
        cases.append(windowed(m, n, 70, -1e4))
        cases[-1][name][0, 0, 0, 3] = spoiler
    return cases


def test_long_caches_and_masks_that_hide_whole_blocks():
    source = language_model_attention()
    compilation = Compilation(source, host_target())
    alone, shared = compilation.model(threads=1), compilation.model(threads=3)
    for case in (*masked_cases(1, 700), *masked_cases(5, 257), *masked_cases(100, 250)):
        actual = list(shared.run(case).values())
        assert_close(actual, oracle(source, case))
        np.testing.assert_array_equal(actual, list(alone.run(case).values()))


@pytest.mark.long
@pytest.mark.parametrize("target", ["x86-64-v3", "host"])
def test_skipping_changes_no_bit_and_stays_within_its_buffers(target, monkeypatch):
    source, (machine,) = language_model_attention(), find_targets(target, "speed", "highest")
    skipping = CheckedModel(Compilation(source, machine))
    monkeypatch.setattr(prompts, "may_mask", lambda *_: False)
    whole = Compilation(source, host_target()).model()
    for case in (*masked_cases(2, 530), *masked_cases(100, 250), *masked_cases(97, 97)):
        np.testing.assert_equal(skipping.run(case), whole.run(case))
