"""Time the decoding of an encoder-decoder model through a stream, beside ONNX Runtime with the cache passed by hand.

    optimum-cli export onnx -m openai/whisper-tiny whisper
    python benchmarks/merged_decoders.py whisper [FOLDER ...]

Each engine decodes 64 tokens greedily from seeded encoder states, on 2 threads, and they take turns. The first step,
which fills the cross-attention cache, counts too. Both must give the same tokens.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import race  # noqa: F401  It turns ONNX Runtime's usage reports off.
import tensorkiln

THREADS, TOKENS, ROUNDS, SENTENCE = 2, 64, 5, 40


def decode(step, config):
    length = config.get("max_source_positions", SENTENCE)
    states = np.random.default_rng(0).standard_normal((1, length, config["d_model"]), np.float32)
    given = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones((1, length), np.int64)}
    tokens = [config["decoder_start_token_id"]]
    for position in range(TOKENS):
        now = {"input_ids": [tokens[-1:]], "use_cache_branch": [position > 0], "cache_position": [position]}
        tokens.append(int(step(given | {name: np.array(x) for name, x in now.items()})[0, -1].argmax()))
    return tokens


def by_stream(model):
    stream, names = model.stream(), [port.name for port in model._signature.inputs]
    return lambda feeds: stream.run({name: feeds[name] for name in names})["logits"]


def by_hand(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    session = onnxruntime.InferenceSession(path, options)
    inputs, outputs = session.get_inputs(), [port.name for port in session.get_outputs()]
    cache = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in inputs if "past" in x.name}

    def step(feeds):
        logits, *presents = session.run(None, {x.name: (feeds | cache)[x.name] for x in inputs})
        for name, present in zip(outputs[1:], presents, strict=True):
            if ".decoder." in name or not feeds["use_cache_branch"][0]:
                cache[name.replace("present", "past_key_values")] = present
        return logits

    return step


def timed(step, config):
    start = time.perf_counter()
    tokens = decode(step, config)
    return tokens, time.perf_counter() - start


def compare(folder):
    path, config = folder / "decoder_model_merged.onnx", json.loads((folder / "config.json").read_text())
    model, turns = tensorkiln.compile(path, state="auto", threads=THREADS), []
    for _ in range(ROUNDS):
        tokens, ours = timed(by_stream(model), config)
        # A new session each time, since the pool of an idle one would spin.
        expected, theirs = timed(by_hand(path), config)
        assert tokens == expected, f"{folder.name} decodes other tokens"
        turns.append((ours, theirs))
    ours, theirs = (TOKENS / statistics.median(times) for times in zip(*turns, strict=True))
    print(f"{folder.name:12} {ours / theirs:.2f}x | tokens a second: tensorkiln {ours:.0f} | onnxruntime {theirs:.0f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or sys.exit(__doc__):
        compare(Path(name))
