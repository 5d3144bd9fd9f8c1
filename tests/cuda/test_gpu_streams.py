"""Streams whose state stays on the GPU, and the profile of a GPU model."""

import gc
import json

import numpy as np
import onnx
import pytest
import tensorkiln
from click.testing import CliRunner
from decoders import WIDTH, decoder, grouped_decoder, listener, merged_decoder, tokens
from stand_in.models import TARGET, counting
from support import Graph, assert_close, normal
from tensorkiln.cli.main import main


def streams(model, **options):
    return [tensorkiln.compile(model, state="auto", target=target, **options).stream() for target in (TARGET, "host")]


def assert_same(pair, feeds):
    actual, expected = (list(stream.run(feeds).values()) for stream in pair)
    assert_close(actual, expected, 1e-4)


def step(count, seed=0, probe=0):
    return {"input_ids": tokens(1, count, seed), "probe": np.array(probe)}


def test_a_cache_grows_and_a_step_is_one_graph(gpu):
    pair = streams(decoder(), dims={"batch": 1})
    for seed, count in enumerate([5, 14, 1, 1, 1]):
        with counting(gpu) as counts:
            assert_same(pair, step(count, seed))
    if gpu:
        assert (counts.launches, counts.replays, counts.allocations, counts.waits) == (0, 1, 0, 1)
        assert counts.uploaded < 32

    with pytest.raises(tensorkiln.Error, match="out of range"):
        pair[0].run(step(30, probe=99))
    copies = [stream.copy() for stream in pair]
    for stream in pair:
        stream.truncate(3)
    for seed in (0, 1):
        assert_same(pair, step(2, seed))
        assert_same(copies, step(1, seed))


def test_replaced_state_is_given_back(gpu):
    with counting(gpu) as counts:
        pair = streams(listener(), dims={"batch": 2})
        for frames in (4, 1, 7):
            assert_same(pair, {"audio": normal(2, 3, frames), "probe": np.array(0)})
        del pair
        gc.collect()
    assert not gpu or counts.bytes <= 0


@pytest.mark.long
def test_state_that_is_written_once(gpu):
    pair = streams(merged_decoder())
    for count, has_past in (3, False), (1, True), (30, True), (2, False), (1, True):
        feeds = {"input_ids": tokens(2, count), "encoded": normal(2, 7, WIDTH), "use_cache_branch": [has_past]}
        assert_same(pair, feeds)


@pytest.mark.long
def test_grouped_query_attention(gpu):
    pair, mask = streams(grouped_decoder()), np.int64([[1] * 5, [1, 1, 1, 0, 0]])
    assert_same(pair, {"input_ids": tokens(2, 5), "attention_mask": mask})
    for seed in range(13):
        mask = np.pad(mask, [(0, 0), (1, 0)], constant_values=1)
        assert_same(pair, {"input_ids": tokens(2, 1, seed), "attention_mask": mask})


def test_a_profile_times_each_kernel_by_events(gpu, tmp_path):
    g = Graph()
    large, small = g.Exp(g.input("x", [40_000]), name="large"), g.Tanh(g.input("y", [3]), name="small")
    onnx.save(g.model(large, small), path := tmp_path / "model.onnx")
    arguments = ["profile", str(path), "--target", TARGET]
    report = json.loads(CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False).stdout)
    assert {x["nodes"][0] for x in report["kernels"]} == {"Exp node 'large'", "Tanh node 'small'"}
    assert all(x["seconds"] > 0 and x["launches"] == 1 for x in report["kernels"])
    assert not gpu or "large" in report["kernels"][0]["nodes"][0]
    assert "2 kernels take" in CliRunner().invoke(main, arguments, catch_exceptions=False).stdout
