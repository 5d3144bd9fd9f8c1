"""Time text generation beside llama.cpp, on SmolLM2-135M in three formats of weights, in one run.

    python benchmarks/llm.py prepare DIR     # with the extra `zoo` and gguf: the GGUF file and the true logits
    python benchmarks/llm.py race DIR MODEL.onnx [bf16|int8|int4 ...]

MODEL.onnx is the zoo's smollm2_decode. Racing needs llama-cpp-python, built for this CPU (conda-forge's llama.cpp is
not, and is several times slower):

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python

Figures are tokens a second on 2 threads. "KL" is the mean divergence of the next token's distribution from
the float32 model's, over a text: speed bought with a worse model does not count. A limit is that of
float32 arithmetic for a prompt, which narrower arithmetic can pass, and that of reading memory for decoding.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

REPO, THREADS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 3
PROMPT, LONG, STEPS, SCORED = 512, 2048, 32, 192
GGUF_TYPES = {"bf16": 32, "int8": 7, "int4": 2}  # BF16, Q8_0, Q4_0
WEIGHTS, BYTES_PER_WEIGHT = 134.5e6, {"bf16": 2, "int8": 34 / 32, "int4": 18 / 32}
# 30 layers, with 3 heads of 64 for keys and for values, in 16 bits.
CACHE_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 2
# The layers' weights, and attention to half the prompt. The head runs once.
OPERATIONS_PER_TOKEN = 2 * 106.2e6 + 30 * 4 * 576 * PROMPT / 2
CELLS = (f"prompt of {PROMPT}", f"decode at {PROMPT}", f"decode at {LONG}")


def prepare(folder: Path) -> None:
    from pydoc_data.topics import topics

    import gguf
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)
    config, width = model.config, model.config.hidden_size // model.config.num_attention_heads
    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / "float32.gguf", "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours; transformers, the two halves.
            array = array.reshape(-1, 2, width // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    text = " ".join((topics["execmodel"] + topics["types"]).split())
    ids = np.array(AutoTokenizer.from_pretrained(REPO)(text).input_ids[: LONG + STEPS])
    with torch.no_grad():
        np.savez(folder / "text.npz", ids=ids, logits=model(torch.from_numpy(ids[None, :SCORED])).logits[0].numpy())


class LlamaCpp:
    def __init__(self, folder: Path, _: str, weights: str) -> None:
        import llama_cpp as api

        self.api, self.quiet = api, api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.quiet, None)
        api.llama_backend_init()
        path = folder / f"{weights}.gguf"
        if not path.exists():
            how = api.llama_model_quantize_default_params()
            how.ftype = GGUF_TYPES[weights]
            api.llama_model_quantize(bytes(folder / "float32.gguf"), bytes(path), ctypes.byref(how))
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 2 * LONG, THREADS, THREADS
        self.context = api.llama_init_from_model(model, options)
        self.words = np.load(folder / "text.npz")["logits"].shape[1]

    def reset(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def feed(self, ids: np.ndarray) -> np.ndarray:
        tokens = (self.api.llama_token * len(ids))(*ids)
        assert self.api.llama_decode(self.context, self.api.llama_batch_get_one(tokens, len(ids))) == 0
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (self.words,)).copy()


class Tensorkiln:
    def __init__(self, _: Path, path: str, weights: str) -> None:
        import tensorkiln

        source = path if weights == "bf16" else tensorkiln.quantize(path, weights=weights)
        model = tensorkiln.compile(source, threads=THREADS, state="auto", precision="medium", last={"logits": 1})
        self.stream = model.stream()

    def reset(self) -> None:
        self.stream.reset()
        self.length = 0

    def feed(self, ids: np.ndarray) -> np.ndarray:
        self.length += len(ids)
        feeds = {"input_ids": ids[None], "attention_mask": np.ones((1, self.length), np.int64)}
        return self.stream.run(feeds)["logits"][0, -1]


def divergence(truth: np.ndarray, logits: np.ndarray) -> float:
    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (np.float64(truth), np.float64(logits)))
    return float((np.exp(p) * (p - q)).sum(1).mean())


def speeds(engine: Any, ids: np.ndarray) -> list[float]:
    def rate(start: int, stop: int, step: int) -> float:
        began = time.perf_counter()
        for at in range(start, stop, step):
            engine.feed(ids[at : min(at + step, stop)])
        return (stop - start) / (time.perf_counter() - began)

    engine.reset()
    prompt, short = rate(0, PROMPT, PROMPT), rate(PROMPT, PROMPT + STEPS, 1)
    rate(PROMPT + STEPS, LONG, PROMPT)
    return [prompt, short, rate(LONG, LONG + STEPS, 1)]


def serve(kind: Any, folder: Path, path: str, weights: str, pipe: Connection) -> None:
    engine, text = kind(folder, path, weights), np.load(folder / "text.npz")
    ids = text["ids"]
    engine.reset()
    # Half through the path for prompts, in chunks, and half a token at a time.
    ends = [*range(32, SCORED // 2 + 1, 32), *range(SCORED // 2 + 1, SCORED + 1)]
    logits = [engine.feed(ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    pipe.send(divergence(text["logits"][np.array(ends) - 1], np.stack(logits)))
    while pipe.recv():
        pipe.send(speeds(engine, ids))


def limits(weights: str) -> list[float]:
    """The most tokens a second in each cell."""
    from tensorkiln.tools.limits import measure_limits

    machine = measure_limits(THREADS)
    steps = (WEIGHTS * BYTES_PER_WEIGHT[weights] + length * CACHE_BYTES_PER_TOKEN for length in (PROMPT, LONG))
    return [machine.operations / OPERATIONS_PER_TOKEN, *(machine.bytes / size for size in steps)]


def race(folder: Path, path: str, weights: str) -> None:
    spawn, pipes, errors = multiprocessing.get_context("spawn"), [], []
    for kind in Tensorkiln, LlamaCpp:
        mine, theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(kind, folder, path, weights, theirs), daemon=True).start()
        theirs.close()
        pipes.append(mine)
        errors.append(mine.recv())
    turns: list[list[list[float]]] = [[], []]
    for _ in range(ROUNDS):
        for pipe, results in zip(pipes, turns, strict=True):
            time.sleep(0.2)
            pipe.send(True)
            results.append(pipe.recv())
    for pipe in pipes:
        pipe.send(False)
    own, peer = ([statistics.median(cell) for cell in zip(*results, strict=True)] for results in turns)
    print(f"{weights}: KL tensorkiln {errors[0]:.4f}, llama.cpp {errors[1]:.4f}")
    for cell, a, b, limit in zip(CELLS, own, peer, limits(weights), strict=True):
        figures = f"{a / b:5.2f}x | tensorkiln {a:.0f}, {a / limit:.0%} of the limit | llama.cpp {b:.0f}"
        print(f"  {cell:16} {figures}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prepare", folder]:
            prepare(Path(folder))
        case ["race", folder, model, *formats]:
            for weights in formats or GGUF_TYPES:
                race(Path(folder), model, weights)
        case _:
            sys.exit(__doc__)
