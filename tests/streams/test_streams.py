"""A stream gives the bits that passing the state by hand gives."""

import copy
import pickle
import threading
from functools import cache

import numpy as np
import pytest
import tensorkiln
from decoders import HEADS, SIZE, WIDTH, ByHand, decoder, grouped_decoder, listener, merged_decoder, named, tokens
from support import Graph, assert_close, normal, oracle
from tensorkiln.api.compilation import Compilation
from tensorkiln.compiler.ir.state import Open
from tensorkiln.targets.registry import find_targets, host_target


@cache
def compiled(build):
    return tensorkiln.compile(build(), state="auto"), tensorkiln.compile(build())


def both(build, shape):
    """A stream, and the same by hand. `shape` is that of all the state at first, or a dict of them."""
    model, plain = compiled(build)
    zeros = {name: np.zeros(shape[name] if isinstance(shape, dict) else shape, np.float32) for name in model.state}
    return model.stream(), ByHand(plain.run, model.state, zeros)


def assert_same(stream, by_hand, feeds):
    actual, expected = stream.run(feeds), by_hand.run(feeds)
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def step(count, batch=1, seed=0, probe=0):
    return {"input_ids": tokens(batch, count, seed), "probe": np.array(probe)}


def sound(frames, batch=2, probe=0):
    return {"audio": normal(batch, 3, frames), "probe": np.array(probe)}


def listeners():
    return both(listener, {"conv_cache": (2, 3, 2), "h0": (1, 2, 4), "c0": (1, 2, 4)})


def operations(model, **options):
    graph = Compilation(model, host_target(), **options).graph
    return [type(node.primitive).__name__ for node in graph.walk()]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_grows(batch):
    stream, by_hand = both(decoder, (batch, HEADS, 0, SIZE))
    counts = [5, *[1] * 14, 40, 1, 100, 1]
    for seed, count in enumerate(counts):
        assert_same(stream, by_hand, step(count, batch, seed))
    assert stream.length == sum(counts)


@pytest.mark.parametrize(
    ("build", "appends", "replaces"), [(decoder, 4, 0), (merged_decoder, 2, 4), (grouped_decoder, 2, 0)]
)
def test_caches_are_appended_to_and_not_copied(build, appends, replaces):
    found = operations(build(), state="auto")
    assert (found.count("Append"), found.count("Replace")) == (appends, replaces)


def test_state_is_replaced():
    stream, by_hand = listeners()
    for frames in (4, 1, 1, 7):
        assert_same(stream, by_hand, sound(frames))
    assert stream.length == 0
    with pytest.raises(tensorkiln.Error, match="cannot be truncated"):
        stream.truncate(0)


def test_state_is_written_once():
    stream, by_hand = both(merged_decoder, (2, HEADS, 0, SIZE))

    def feeds(count, source, has_past):
        return {"input_ids": tokens(2, count), "encoded": normal(2, source, WIDTH), "use_cache_branch": [has_past]}

    for source in (7, 20):  # The first branch starts afresh, whatever the stream holds.
        assert_same(stream, by_hand, feeds(3, source, False))
        for count in (1, 1, 30, 1):
            assert_same(stream, by_hand, feeds(count, source, True))
    stream.truncate(2)
    by_hand.state = {name: x[:, :, :2] if "decoder" in name else x for name, x in by_hand.state.items()}
    assert_same(stream, by_hand, feeds(1, 20, True))


def test_grouped_query_attention_with_padding():
    stream, by_hand = both(grouped_decoder, (2, 2, 0, 16))
    model, pairs = grouped_decoder(), compiled(grouped_decoder)[0].state
    names = [value.name for value in model.graph.output]
    reference = ByHand(lambda feeds: dict(zip(names, oracle(model, feeds), strict=True)), pairs, by_hand.state)
    mask = np.array([[1] * 6, [1] * 4 + [0] * 2])
    for seed in range(20):
        feeds = {"input_ids": tokens(2, 1 if seed else 6, seed), "attention_mask": mask}
        assert_close(stream.copy().run(feeds)["logits"][:, :4], reference.run(feeds)["logits"][:, :4])
        assert_same(stream, by_hand, feeds)
        mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
    with pytest.raises(tensorkiln.Error, match="total_sequence_length is 3, but the stream has 25 positions"):
        stream.run({"input_ids": tokens(2, 1), "attention_mask": np.ones((2, 3), np.int64)})


def test_a_window_starts_empty_and_a_past_may_have_other_readers():
    g = Graph()
    x, window, history = g.input("x", ["n", 2]), g.input("a", [None, 2]), g.input("b", [None, 2])
    recent, longer = g.Slice(g.Concat(window, x, axis=0), [-3], [99], [0]), g.Concat(history, x, g.Neg(x), axis=0)
    model = g.model(named(g, g.Concat(window, g.Abs(history), axis=0), "y"), recent, longer)
    pairs = {"a": recent, "b": longer}
    stream = tensorkiln.compile(model, state=pairs).stream()
    by_hand = ByHand(tensorkiln.compile(model).run, pairs, dict.fromkeys(pairs, normal(0, 2)))
    for count in (1, 1, 2, 30, 5):
        assert_same(stream, by_hand, {"x": normal(count, 2)})


def test_reset_truncate_and_copy():
    stream, by_hand = both(decoder, (1, HEADS, 0, SIZE))
    empty = dict(by_hand.state)
    assert_same(stream, by_hand, step(20))
    twin, at_twenty = copy.copy(stream), dict(by_hand.state)

    stream.truncate(12)
    stream.truncate(7)
    assert (stream.length, twin.length) == (7, 20)
    by_hand.state = {name: x[:, :, :7] for name, x in at_twenty.items()}
    assert_same(stream, by_hand, step(30))
    by_hand.state = at_twenty
    assert_same(twin, by_hand, step(2))

    for length in (38, -1, 1.5, 2**70):
        with pytest.raises(tensorkiln.Error, match=r"length|it has 37"):
            stream.truncate(length)
    stream.reset()
    by_hand.state = {name: x.repeat(2, 0) for name, x in empty.items()}
    assert_same(stream, by_hand, step(3, batch=2))


def test_a_run_that_fails_leaves_a_cache_as_it_was():
    stream, by_hand = both(decoder, (1, HEADS, 0, SIZE))
    for count in (3, 1, 60):
        with pytest.raises(tensorkiln.Error, match="Gather"):
            stream.run(step(4 * count, seed=9, probe=99))
        with pytest.raises(tensorkiln.Error, match="has the shape"):  # Only once the model has run.
            stream.run(step(count, seed=9), out={"logits": np.empty((100, 100), np.float32)})
        assert_same(stream, by_hand, step(count))
    with pytest.raises(tensorkiln.Error, match="past_key_values"):
        stream.run(step(1, batch=2))
    assert_same(stream, by_hand, step(1))


def test_a_run_that_fails_leaves_replaced_state_as_it_was():
    stream, by_hand = listeners()
    with pytest.raises(tensorkiln.Error, match="Gather"):
        stream.run(sound(5, batch=1, probe=99))
    for frames in (2, 3, 4):
        assert_same(stream, by_hand, sound(frames))
        with pytest.raises(tensorkiln.Error, match="Gather"):
            stream.run(sound(5, probe=99))
    stream.reset()
    assert_same(stream, listeners()[1], sound(2))


def test_the_state_counts_towards_the_memory_limit():
    stream, by_hand = both(decoder, (1, HEADS, 0, SIZE))
    model = compiled(decoder)[0]
    model.memory_limit = 100_000
    try:
        with pytest.raises(tensorkiln.Error, match="its limit is 100000"):
            while stream.length < 1000:
                assert_same(stream, by_hand, step(4))
        assert 64 < stream.length < 100_000 // (4 * WIDTH * 4)
        fresh = stream.copy()
        fresh.reset()
        fresh.run(step(4))
    finally:
        model.memory_limit = None
    assert_same(stream, by_hand, step(4))


def test_streams_share_a_model_among_threads():
    def talk(seed, results):
        stream = compiled(decoder)[0].stream()
        results[seed] = [stream.run(step(1 + turn % 3, seed=seed))["logits"] for turn in range(40)][-1]

    alone, together = {}, {}
    threads = [threading.Thread(target=talk, args=(seed, together)) for seed in range(4)]
    for seed, thread in enumerate(threads):
        talk(seed, alone)
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_equal(together, alone)


def test_a_stream_in_use_is_refused():
    stream, by_hand = both(decoder, (1, HEADS, 0, SIZE))
    refusals = []

    def intrude():
        for call in (lambda: stream.run(step(1)), stream.reset, stream.copy, lambda: stream.truncate(0)):
            with pytest.raises(tensorkiln.Error, match="in use by another thread") as refusal:
                call()
            refusals.append(refusal)

    class Stop:
        """The runner asks it once the run has begun."""

        def __bool__(self):
            thread = threading.Thread(target=intrude)
            thread.start()
            thread.join()
            return False

    compiled(decoder)[0]._run(step(5), None, Stop(), stream._state)
    assert len(refusals) == 4
    by_hand.run(step(5))
    assert_same(stream, by_hand, step(1))


def test_a_cache_is_half_as_large_at_medium_precision():
    model = tensorkiln.compile(decoder(), state="auto", precision="medium")
    (target,) = find_targets("host", "speed", "medium")
    graph = Compilation(decoder(), target, state="auto").graph
    assert {node.output.dtype.name for node in graph.walk() if isinstance(node.primitive, Open)} == {"f16"}
    stream, by_hand = model.stream(), both(decoder, (1, HEADS, 0, SIZE))[1]
    for count in (9, 1, 30, 1):
        assert_close(stream.run(step(count))["logits"], by_hand.run(step(count))["logits"], 2e-2)


def test_state_survives_saving_and_pickling(tmp_path):
    model = compiled(listener)[0]
    model.save(tmp_path / "model.kiln")
    for other in (tensorkiln.load(tmp_path / "model.kiln"), pickle.loads(pickle.dumps(model))):
        assert other.state == {"conv_cache": "conv_cache_out", "h0": "hn", "c0": "cn"}
        assert_same(other.stream(), listeners()[1], sound(3))


def test_misuse_is_explained():
    model, plain = compiled(listener)
    with pytest.raises(tensorkiln.Error, match=r"runs only as a stream.*model\.stream\(\)"):
        model.run(sound(1))
    with pytest.raises(tensorkiln.Error, match="'h0' is state"):
        model.stream().run(sound(1) | {"h0": normal(1, 2, 4)})
    with pytest.raises(tensorkiln.Error, match="compile it with state="):
        plain.stream()
    with pytest.raises(tensorkiln.Error, match="cannot be pickled"):
        pickle.dumps(model.stream())
