"""`last=` gives the last position of an output, and spares the work of the others."""

import numpy as np
import pytest
import tensorkiln
from decoders import HEADS, SIZE, WIDTH, WORDS, decoder, grouped_decoder, merged_decoder, named, tokens
from support import Graph, assert_close, normal, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir.fused import Fused
from tensorkiln.targets.registry import host_target


def flattened():
    """As GPT-2 is exported: the batch and the positions share an axis around each Gemm."""
    g = Graph()
    x = g.input("x", ["batch", "n", 6])
    y = g.Gemm(g.Tanh(g.Gemm(g.Reshape(x, [-1, 6]), normal(6, 7))), normal(7, WORDS))
    return g.model(named(g, g.Reshape(y, g.Concat(g.Shape(x, end=2), [WORDS], axis=0)), "logits"))


def mixing():
    """The last position needs all the others, up to the cumulative sum; and a gather and a pad follow it."""
    g = Graph()
    y = g.Gather(g.CumSum(g.input("x", ["batch", "n", 6]), 1), [5, 0, 3], axis=2)
    y = g.Pad(g.Sub(y, g.ReduceMean(y, [1])), [0, 1, 0, 0, 0, 0])
    return g.model(named(g, g.MatMul(y, normal(3, WORDS)), "logits"))


def caches(names, *shape):
    return {f"past_key_values.{name}": normal(*shape, seed=seed) for seed, name in enumerate(names)}


MERGED = {"input_ids": tokens(2, 5), "encoded": normal(2, 7, WIDTH)}
MERGED |= caches(["0.decoder.key", "0.decoder.value", "0.encoder.key", "0.encoder.value"], 2, HEADS, 7, SIZE)
GROUPED = {"input_ids": tokens(1, 5), "attention_mask": np.ones((1, 8), np.int64)}
CASES = {
    flattened: [{"x": normal(3, 5, 6)}, {"x": normal(1, 1, 6)}],
    mixing: [{"x": normal(3, 5, 6)}],
    merged_decoder: [MERGED | {"use_cache_branch": np.array([flag])} for flag in (True, False)],
    grouped_decoder: [GROUPED | caches(["0.key", "0.value"], 1, 2, 3, 16)],
}


@pytest.mark.parametrize("build", CASES)
def test_only_the_last_position_is_computed(build):
    compilation = Compilation(build(), host_target(), last={"logits": -2})
    steps = [
        step for node in compilation.graph.walk() if isinstance(node.primitive, Fused) for step in node.primitive.steps
    ]
    logits = [step.type.shape for step in steps if step.type.shape[-1:] == (WORDS,) and len(step.type.shape) > 2]
    assert logits and all(shape[-2] == 1 for shape in logits)
    model = compilation.model()
    for feeds in CASES[build]:
        whole, *others = oracle(build(), feeds)
        assert_close(list(model.run(feeds).values()), [whole[:, -1:], *others])


def test_another_output_may_need_every_position():
    feeds = {"input_ids": tokens(2, 5), "probe": np.array(3)} | caches(["0.key", "0.value"], 2, HEADS, 3, SIZE)
    whole, *others = oracle(decoder(1), feeds)
    assert_close(list(tensorkiln.compile(decoder(1), last={"logits": 1}).run(feeds).values()), [whole[:, -1:], *others])


def test_refusals():
    with pytest.raises(tensorkiln.Error, match="output 'logits': it is empty along axis 1"):
        tensorkiln.compile(flattened(), last={"logits": 1}).run({"x": normal(2, 0, 6)})
    for last, error in [({"y": 1}, "no output"), ({"logits": 3}, "no axis 3"), (["logits"], "must be a dict")]:
        with pytest.raises(tensorkiln.Error, match=error):
            tensorkiln.compile(flattened(), last=last)
