"""GroupQueryAttention's caches: windowed, shared with the present, and fed in padded chunks."""

import numpy as np
import pytest
import tensorkiln
from decoders import ByHand, grouped_decoder, named, tokens
from support import Graph, assert_close, normal, oracle

PASTS = ["past_key_values.0.key", "past_key_values.0.value"]
PRESENTS = ["present.0.key", "present.0.value"]


def step(new, total):
    return {"input_ids": tokens(1, new, total), "attention_mask": np.ones((1, total), np.int64)}


def attention(*further, before=lambda g, x, weight: x, **attributes):
    """`further` are the operands from position_ids on. A tuple among them declares an input."""
    g = Graph()
    q, k, v = (g.input(name, ["batch", "new", width]) for name, width in zip("qkv", (64, 32, 32), strict=True))
    operands = [before(g, q, normal(16, seed=1)), before(g, k, normal(16, seed=2)), v]
    operands += [g.input(name, ["batch", 2, "past", 16]) for name in PASTS]
    operands += [
        g.input("last", ["batch"], np.int32),
        g.input("total", [], np.int32),
        *(normal(40, 8, seed=n) for n in (3, 4)),
    ]
    operands += [g.input(*x) if isinstance(x, tuple) else x for x in further]
    options = {"outputs": 3, "domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    results = g.GroupQueryAttention(*operands, **options, **attributes)
    return g.model(*(named(g, x, name) for x, name in zip(results, ["y", *PRESENTS], strict=True)))


def operands(new, room, lengths, total=None):
    feeds = {
        name: normal(len(lengths), new, width, seed=ord(name)) for name, width in zip("qkv", (64, 32, 32), strict=True)
    }
    feeds |= {name: normal(len(lengths), 2, room, 16, seed=seed) for seed, name in enumerate(PASTS)}
    return feeds | {"last": np.int32(lengths) - 1, "total": np.array(total or max(lengths), np.int32)}


def test_a_windowed_cache():
    source = attention(None, ("bias", [1, 4, "new", "all"]), local_window_size=4, sliding_window_cache=1)
    model = tensorkiln.compile(source)
    for new, room, lengths in [
        (3, 6, [3]),
        (11, 6, [11, 11]),
        (1, 4, [5, 9]),
        (1, 6, [7, 12]),
        (9, 6, [20]),
        (2, 7, [9]),
    ]:
        feeds = operands(new, room, lengths) | {"bias": normal(1, 4, new, max(lengths))}
        actual, expected = list(model.run(feeds).values()), oracle(source, feeds)
        for item, length in enumerate(lengths):
            gap = room - 4 + 1
            resident = length - gap * max(-((room - length) // gap), 0)
            assert_close(actual[0][item, :length], expected[0][item, :length])
            assert_close([x[item, :, :resident] for x in actual[1:]], [x[item, :, :resident] for x in expected[1:]])
    with pytest.raises(tensorkiln.Error, match=r"holds 3 positions.*window of 4"):
        model.run(operands(1, 3, [2]) | {"bias": normal(1, 4, 1, 2)})


def test_a_stream_of_a_windowed_cache():
    source = grouped_decoder(local_window_size=4, sliding_window_cache=1)
    stream = tensorkiln.compile(source, state="auto").stream()
    reference = ByHand(
        lambda feeds: dict(zip(["logits", *PRESENTS], oracle(source, feeds), strict=True)),
        dict(zip(PASTS, PRESENTS, strict=True)),
        dict.fromkeys(PASTS, np.zeros((1, 2, 6, 16), np.float32)),
    )
    for new in (2, 1, 9, *[1] * 8, 5):
        feeds = step(new, stream.length + new)
        assert_close(stream.run(feeds)["logits"], reference.run(feeds)["logits"])


def test_normalised_queries_and_keys():
    """ONNX Runtime has these operands only on GPUs, so it gets the nodes that they stand for."""

    def normalised(g, x, weight):
        heads = g.SimplifiedLayerNormalization(g.Reshape(x, [0, -1, 16]), weight, axis=-1, epsilon=0.5)
        return g.Reshape(heads, g.Shape(x))

    model = tensorkiln.compile(attention(*[None] * 5, normal(16, seed=1), normal(16, seed=2), qk_norm_epsilon=0.5))
    feeds = operands(3, 4, [7])
    assert_close(list(model.run(feeds).values()), oracle(attention(before=normalised), feeds))


def test_padded_chunks():
    source = attention(*[None] * 7, ("valid", ["batch"], np.int32))
    feeds = operands(4, 12, [9, 5, 3], total=12) | {"valid": np.int32([4, 2, 0])}
    model = tensorkiln.compile(source)
    actual, expected = list(model.run(feeds).values()), oracle(source, feeds)
    for item, (valid, length) in enumerate(zip(feeds["valid"], feeds["last"] + 1, strict=True)):
        assert_close(actual[0][item, :valid], expected[0][item, :valid])
        assert_close([x[item, :, :length] for x in actual[1:]], [x[item, :, :length] for x in expected[1:]])
    with pytest.raises(tensorkiln.Error, match="does not fit 5 new ones"):
        model.run(feeds | {"valid": np.int32([5, 2, 0])})


def test_one_buffer_is_both_past_and_present():
    model = tensorkiln.compile(grouped_decoder())
    by_hand = ByHand(model.run, dict(zip(PASTS, PRESENTS, strict=True)), dict.fromkeys(PASTS, normal(1, 2, 0, 16)))
    buffers = [np.full((1, 2, 2000, 16), np.nan, np.float32) for _ in PASTS]
    pasts, out = (dict(zip(names, buffers, strict=True)) for names in (PASTS, PRESENTS))
    model.memory_limit = buffers[0].nbytes // 2
    for new, total in [(5, 5), (1, 6), (3, 9)]:
        logits = model.run(step(new, total) | pasts, out=out)["logits"]
        np.testing.assert_array_equal(logits, by_hand.run(step(new, total))["logits"])
        np.testing.assert_array_equal(buffers[0][:, :, :total], by_hand.state[PASTS[0]])
        assert np.isnan(buffers[0][:, :, total:]).all()

    # An array that feeds another input too must be read whole before it is written.
    model.memory_limit = None
    both = normal(1, 2, 9, 16)
    expected = model.run(step(1, 5) | dict.fromkeys(PASTS, both))
    np.testing.assert_equal(model.run(step(1, 5) | dict.fromkeys(PASTS, both), out={PRESENTS[0]: both}), expected)
